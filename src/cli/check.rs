//! `streamflow check`: verifying or repairing the data directory of a stopped broker.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use anyhow::{Context, anyhow, ensure};

use super::{OutputError, print_line};
use crate::broker::{self, BrokerError, Catalog, CheckReport};
use crate::runtime::host::{self, Directory};
use crate::storage::{Damage, Fate, PartitionKey};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// The directory to verify
    #[arg(long, env = "STREAMFLOW_DATA_DIR", value_name = "DIR", default_value = "./data")]
    data_dir: PathBuf,

    /// Save what can be saved, and give up the rest. The damaged files are kept
    #[arg(long)]
    repair: bool,
}

pub(super) fn run(args: Args) -> anyhow::Result<()> {
    let report = check(&args)?;
    // A repair has listed its findings already.
    let findings = if args.repair { Vec::new() } else { findings(&report) };
    // The exit code must tell of damage even if nobody reads the list to its end.
    match findings.into_iter().chain(outcome(&report, args.repair)).try_for_each(print_line) {
        Err(error) if matches!(error.downcast_ref(), Some(OutputError::Closed)) => {}
        printed => printed?,
    }
    ensure!(
        report.is_sound() || args.repair,
        "{} is damaged. Restore a backup, or add --repair to save what can be saved",
        args.data_dir.display()
    );
    Ok(())
}

/// Why a broker did not start, with what to do next if the cause is damage.
pub(super) fn explain_refusal(error: BrokerError) -> anyhow::Error {
    let advice = match is_damage(&error) {
        true => ". Run `streamflow check` on the directory to see what is affected",
        false => "",
    };
    anyhow!("cannot open the data directory: {error}{advice}")
}

fn is_damage(error: &BrokerError) -> bool {
    matches!(error, BrokerError::Storage(error) if error.is_damage())
}

fn check(&Args { ref data_dir, repair }: &Args) -> anyhow::Result<CheckReport> {
    // Taking the lock would make a data directory of whatever is there.
    let path = data_dir.display();
    data_dir.read_dir().with_context(|| format!("cannot read {path}"))?;
    ensure!(
        data_dir.join("layout").exists(),
        "{path} has no file named layout. Either it is no data directory, or it is beyond repair \
         and must be restored from a backup"
    );
    let directory = Arc::new(Directory::lock(data_dir, true)?);

    let cpus = core_affinity::get_core_ids().unwrap_or_default();
    let cpu = cpus.last().context("cannot list the processors")?;
    let (sender, outcome) = mpsc::channel();
    let main = async move || {
        let mut listed = Ok(());
        let should_repair = |report: &CheckReport| {
            repair && {
                listed = list_durably(report);
                listed.is_ok()
            }
        };
        let checked = broker::check(directory, should_repair).await;
        drop(sender.send((checked, listed)));
    };
    host::start_core(cpu.id, main)?.join();
    let (checked, listed) = outcome.recv()?;
    listed.context("nothing was repaired, because the findings cannot be written")?;
    checked.map_err(|error| match is_damage(&error) {
        true => anyhow!("{error}. This is beyond repair: restore {path} from a backup"),
        false => error.into(),
    })
}

/// After a repair, this list is all that tells of the losses.
fn list_durably(report: &CheckReport) -> io::Result<()> {
    let mut output = io::stdout().lock();
    findings(report).iter().try_for_each(|line| writeln!(output, "{line}"))?;
    output.flush()?;
    let file = File::from(output.as_fd().try_clone_to_owned()?);
    if file.metadata()?.is_file() { file.sync_all() } else { Ok(()) }
}

fn findings(report: &CheckReport) -> Vec<String> {
    let damage = report.damage.iter().map(|damage| describe(damage, &report.catalog));
    let topics = report.restored_topics.iter().map(|topic| {
        format!(
            "the catalog lacks partitions of topic id {} that have data: a repair puts them in topic {:?} with {}",
            topic.id,
            topic.name,
            count(topic.partition_count as usize, "partition"),
        )
    });
    let suspended = report.suspended_topics.iter().map(|topic| {
        format!(
            "topic {:?} may have had later settings than {:?}, so a repair makes it keep everything",
            topic.name,
            topic.config.overrides(),
        )
    });
    damage.chain(topics).chain(suspended).collect()
}

fn outcome(report: &CheckReport, is_repaired: bool) -> Vec<String> {
    let originals = report.originals.iter().map(|name| format!("kept the original as {name}"));
    let outcome = match (report.is_sound(), is_repaired) {
        (true, _) => "no damage",
        (false, true) => "repaired",
        (false, false) => "damaged",
    };
    let summary = format!(
        "{outcome}: {}, {}, {} of intact batches",
        count(report.catalog.topics().len(), "topic"),
        count(report.segment_count, "segment"),
        bytesize::ByteSize(report.intact_bytes),
    );
    originals.chain([summary]).collect()
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn describe(damage: &Damage, catalog: &Catalog) -> String {
    let (file, key, offsets, fate) = match damage {
        Damage::Structure(error) => return error.to_string(),
        Damage::Records { file, key, offsets, fate } => (file, *key, offsets, fate),
    };
    let end = offsets.end;
    let fate = match fate {
        Fate::Saved => "are unreadable, and a repair saves them".to_owned(),
        Fate::Lost => "are lost".to_owned(),
        Fate::Unknown => format!("may have been used, so a repair moves the end to {end}"),
    };
    format!("{file}: offsets {} to {} of {} {fate}", offsets.start, end - 1, owner(key, catalog))
}

fn owner(key: PartitionKey, catalog: &Catalog) -> String {
    match catalog.topic_by_id(key.topic) {
        Some(topic) => format!("partition {} of topic {:?}", key.partition, topic.name),
        None if key.topic == 0 => "the catalog of topics".to_owned(),
        None => format!("the broker's own state ({key})"),
    }
}
