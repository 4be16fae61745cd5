//! Times the STEF decoder on a file: `cargo bench --bench stef -- Metrics|Spans FILE`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use streamflow::stef::{OtlpWriter, Reader, Schema, Signal};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const PATIENCE: Duration = Duration::from_secs(1);
const PASSES_MIN: usize = 5;

fn main() -> anyhow::Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|it| it != "--bench"));
    let (root, signal, file) = match &arguments[..] {
        [root, file] if root == "Metrics" => (root, Signal::Metrics, file),
        [root, file] if root == "Spans" => (root, Signal::Spans, file),
        _ => bail!("give Metrics or Spans, and a stream's file"),
    };
    let stream = std::fs::read(file)?;
    let (records, decode_ns) = best(|| pass(root, &stream, None))?;
    let (_, otlp_ns) =
        best(|| pass(root, &stream, Some(OtlpWriter::new(signal, 256 << 10, 10 << 20))))?;
    println!(
        "{}",
        serde_json::json!({"records": records, "decode_ns": decode_ns, "otlp_ns": otlp_ns})
    );
    Ok(())
}

/// The number of records, and the time for each in the quickest pass.
fn best(pass: impl Fn() -> anyhow::Result<u64>) -> anyhow::Result<(u64, f64)> {
    let (started, mut times, mut record_count) = (Instant::now(), Vec::new(), 0);
    while times.len() < PASSES_MIN || started.elapsed() < PATIENCE {
        let start = Instant::now();
        record_count = pass()?;
        times.push(start.elapsed());
    }
    let best = times.into_iter().min().unwrap_or_default();
    Ok((record_count, best.as_nanos() as f64 / record_count as f64))
}

fn pass(root: &str, mut stream: &[u8], mut writer: Option<OtlpWriter>) -> anyhow::Result<u64> {
    let mut reader = Reader::new(Schema::otel().clone(), root).context("no such root")?;
    while !stream.is_empty() {
        reader.feed(&mut stream)?;
        while reader.advance()? {
            let record = black_box(reader.record());
            black_box(writer.as_mut().map(|writer| writer.push(record)).transpose()?);
        }
    }
    black_box(writer.and_then(|mut writer| writer.finish()));
    Ok(reader.record_id())
}
