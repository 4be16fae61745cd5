//! Consumer groups that each commit a new offset once a second.
//!
//! The groups take turns, so a commit's serial decides its group and its offset. A commit goes out
//! on any idle connection, and one that finds none is late.

use std::ops::Range;
use std::time::Duration;

use anyhow::ensure;
use bytes::Bytes;

use super::figures::{Figures, Flow};
use super::generator::Target;
use super::producers::Stream;
use super::protocol::{Position, Protocol};
use super::ring::Ring;

/// A connection serves one commit at a time, so this keeps the schedule up to 31 ms a commit.
const GROUPS_PER_LINK: usize = 32;
const LINKS_MAX: usize = 512;

pub(super) fn group_id(topic: &str, group: u64) -> String {
    format!("{topic}-{group}")
}

/// The groups of one topic, which outlast a run.
pub(super) struct Groups {
    topic: String,
    partitions: u64,
    count: u64,
    sent_commits: u64,
}

impl Groups {
    /// `None` if the stream's shape has none.
    pub(super) fn of(stream: &Stream) -> Option<Self> {
        let (partitions, count) =
            (stream.shape.partitions.into(), stream.shape.committing_groups.into());
        (count > 0).then(|| Self {
            topic: stream.topic.clone(),
            partitions,
            count,
            sent_commits: 0,
        })
    }

    /// The group's id and position in the commit with this serial.
    fn commit(&self, serial: u64) -> (String, Position) {
        let (group, turn) = (serial % self.count, serial / self.count);
        (group_id(&self.topic, group), ((group % self.partitions) as u32, turn as i64 + 1))
    }

    /// Fails unless each group that has committed has the offset of its last commit.
    pub(super) fn verify(&self, target: Target<'_>) -> anyhow::Result<Figures> {
        let mut socket = target.connect()?;
        let last_commits = self.sent_commits.saturating_sub(self.count)..self.sent_commits;
        for (group, (partition, sent)) in last_commits.map(|serial| self.commit(serial)) {
            let stored = target.protocol.committed(&mut socket, &group, &self.topic, partition)?;
            ensure!(stored == Some(sent), "group {group} committed {sent}, but has {stored:?}");
        }
        Ok([("verified_groups".into(), self.sent_commits.min(self.count) as f64)].into())
    }
}

pub(super) struct Committers<'a> {
    protocol: &'a dyn Protocol,
    groups: &'a mut Groups,
    /// The serial of this run's first commit.
    first_serial: u64,
    first_link: usize,
    idle_links: Vec<usize>,
    /// The serial of each link's latest commit.
    serials: Vec<u64>,
    /// By group. Two commits of one group on different connections could overtake each other.
    is_committing: Vec<bool>,
    pub(super) flow: Flow,
}

impl<'a> Committers<'a> {
    pub(super) fn new(
        protocol: &'a dyn Protocol,
        groups: &'a mut Groups,
        first_link: usize,
    ) -> Self {
        let link_count = (groups.count as usize).div_ceil(GROUPS_PER_LINK).min(LINKS_MAX);
        Self {
            protocol,
            first_serial: groups.sent_commits,
            first_link,
            idle_links: (first_link..first_link + link_count).collect(),
            serials: vec![0; link_count],
            is_committing: vec![false; groups.count as usize],
            groups,
            flow: Flow::default(),
        }
    }

    pub(super) fn links(&self) -> Range<usize> {
        self.first_link..self.first_link + self.serials.len()
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.idle_links.len() < self.serials.len()
    }

    fn due(&self, serial: u64) -> Duration {
        Duration::from_secs(serial - self.first_serial) / self.groups.count as u32
    }

    /// Sends the commits that are due. Returns when the next is, unless it waits for a reply.
    pub(super) fn poll(&mut self, ring: &mut Ring, now: Duration) -> Option<Duration> {
        loop {
            let serial = self.groups.sent_commits;
            let (due, group) = (self.due(serial), (serial % self.groups.count) as usize);
            if due > now {
                return Some(due);
            }
            let link = self.idle_links.pop_if(|_| !self.is_committing[group])?;
            let (id, position) = self.groups.commit(serial);
            self.protocol.put_commit(ring.outbox(link), &id, &self.groups.topic, position);
            self.serials[link - self.first_link] = serial;
            self.is_committing[group] = true;
            self.groups.sent_commits += 1;
        }
    }

    pub(super) fn handle_reply(
        &mut self,
        link: usize,
        frame: Bytes,
        now: Duration,
    ) -> anyhow::Result<()> {
        self.protocol.read_commit(frame)?;
        let serial = self.serials[link - self.first_link];
        self.is_committing[(serial % self.groups.count) as usize] = false;
        self.idle_links.push(link);
        self.flow.requests += 1;
        self.flow.count_latency(self.due(serial), now);
        Ok(())
    }
}
