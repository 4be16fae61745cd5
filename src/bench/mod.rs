//! `streamflow bench`: a load generator, and the yardsticks that its figures are held against.
//! `docs/bench.md` has the method.

mod admin;
mod args;
mod batches;
mod ceiling;
mod committers;
mod consumers;
mod figures;
mod generator;
mod ingest;
mod ledger;
mod outbox;
mod probes;
mod process;
mod producers;
mod protocol;
mod report;
mod ring;
mod server;
mod trial;
mod verify;
mod workload;

use std::io::Write;

use anyhow::Context;

pub use args::BenchArgs;
use report::Report;
use trial::Bench;

/// Runs the workloads that `args` names, and prints what was measured.
pub fn run(args: BenchArgs) -> anyhow::Result<()> {
    if let Some(directory) = &args.serve_ceiling {
        return ceiling::serve(directory, args.protocol);
    }
    let cases = args.cases()?;
    let bench = Bench::new(&args)?;
    let mut report = Report::default();
    for round in 1..=args.rounds {
        for case in &cases {
            eprintln!("round {round} of {}: {case}", args.rounds);
            bench.measure(case, &mut report).with_context(|| format!("cannot measure {case}"))?;
        }
    }
    let text = if args.json { report.json()? } else { report.tables() };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}
