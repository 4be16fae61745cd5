//! Prints the records of a STEF stream as JSON lines: `stef SCHEMA.stef ROOT FILE`.

use std::io::Write;

use anyhow::{Context, bail, ensure};
use streamflow::stef::{Reader, Schema};

fn main() -> anyhow::Result<()> {
    let [_, schema, root, file] = &Vec::from_iter(std::env::args())[..] else {
        bail!("give a .stef file, the name of a root, and a stream's file");
    };
    let schema = Schema::parse(&std::fs::read_to_string(schema)?)?;
    let mut reader = Reader::new(schema.into(), root).context("the schema has no such root")?;
    let (stream, mut line) = (std::fs::read(file)?, Vec::new());
    let (mut rest, mut out) = (&stream[..], std::io::stdout().lock());
    while !rest.is_empty() {
        reader.feed(&mut rest)?;
        while reader.advance()? {
            line.clear();
            reader.write_json(&mut line, 1 << 30)?;
            line.push(b'\n');
            out.write_all(&line)?;
        }
    }
    ensure!(reader.is_between_frames(), "the stream ends within a frame");
    Ok(())
}
