//! What stays in memory of a run: 2¼ bytes for each key, which tell where in the run it can be.
//!
//! The hashes are cut into equal ranges, the buckets, of 16 keys on average. The summary has the
//! position at which each bucket ends, and then the last two bytes of each hash. So one absent key
//! in 4,096 costs a read, and a present one costs the read of just its own page.

use super::KeyHash;

const BUCKET_KEYS: usize = 16;
const END_BYTES: usize = 4;
const FINGERPRINT_BYTES: usize = 2;

/// The same bytes are in memory and on disk.
pub(super) struct Summary {
    key_count: usize,
    bytes: Vec<u8>,
}

impl Summary {
    /// To be filled, either through [`Self::add`] or with stored bytes.
    pub(super) fn blank(key_count: usize) -> Self {
        let size_bytes =
            key_count.div_ceil(BUCKET_KEYS) * END_BYTES + key_count * FINGERPRINT_BYTES;
        Self { key_count, bytes: vec![0; size_bytes] }
    }

    /// Every key must be added, in order.
    pub(super) fn add(&mut self, position: usize, key: KeyHash, next: Option<KeyHash>) {
        let count = self.bucket_count();
        let ended = self.bucket(key)..next.map_or(count, |next| self.bucket(next));
        let (ends, fingerprints) = self.bytes.split_at_mut(count * END_BYTES);
        ends.as_chunks_mut().0[ended].fill((position as u32 + 1).to_le_bytes());
        fingerprints.as_chunks_mut().0[position] = fingerprint(key);
    }

    /// The positions in the run that can have `key`, in order.
    pub(super) fn positions(&self, key: KeyHash) -> impl Iterator<Item = usize> {
        let (ends, fingerprints) = self.bytes.split_at(self.bucket_count() * END_BYTES);
        let end = |bucket: usize| u32::from_le_bytes(ends.as_chunks().0[bucket]) as usize;
        let bucket = self.bucket(key);
        let positions = bucket.checked_sub(1).map_or(0, end)..end(bucket);
        let in_bucket = fingerprints.as_chunks().0.get(positions.clone()).unwrap_or_default();
        let matches =
            positions.zip(in_bucket).filter(move |(_, found)| **found == fingerprint(key));
        matches.map(|(position, _)| position)
    }

    pub(super) fn key_count(&self) -> usize {
        self.key_count
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }

    fn bucket_count(&self) -> usize {
        self.key_count.div_ceil(BUCKET_KEYS)
    }

    fn bucket(&self, key: KeyHash) -> usize {
        (((key.0 >> 64) * self.bucket_count() as u128) >> 64) as usize
    }
}

fn fingerprint(key: KeyHash) -> [u8; FINGERPRINT_BYTES] {
    (key.0 as u16).to_be_bytes()
}
