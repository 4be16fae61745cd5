//! What a caller hands to a producer, and what it gets back.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::Shared;
use tokio::sync::oneshot;

use crate::client::Error;
use crate::record::Header;

/// A record to send. It borrows its bytes, which [`Producer::send`](super::Producer::send) copies.
///
/// ```
/// use streamflow::client::NewRecord;
///
/// let text = NewRecord::new("2 teas").key("table 4");
/// let bytes = NewRecord::new(&[0xff, 0x00]).headers(&[("source", Some(b"till"))]).partition(2);
/// let deletion = NewRecord::tombstone("table 4").timestamp_ms(1_700_000_000_000);
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct NewRecord<'a> {
    /// Records with the same key go to the same partition.
    pub key: Option<&'a [u8]>,
    /// Null is a tombstone in a compacted topic.
    pub value: Option<&'a [u8]>,
    /// A name can repeat.
    pub headers: &'a [Header<'a>],
    /// Milliseconds since the Unix epoch. Without them, the time of sending.
    pub timestamp_ms: Option<i64>,
    /// Without one, the key chooses.
    pub partition: Option<u32>,
}

impl<'a> NewRecord<'a> {
    /// A record with only a value: a string or bytes.
    pub fn new(value: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { value: Some(value.as_ref()), ..Self::default() }
    }

    /// A record with a key and a null value.
    pub fn tombstone(key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self::default().key(key)
    }

    /// Sets the key: a string or bytes.
    pub fn key(self, key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { key: Some(key.as_ref()), ..self }
    }

    /// Sets the headers.
    pub fn headers(self, headers: &'a [Header<'a>]) -> Self {
        Self { headers, ..self }
    }

    /// Sets the timestamp.
    pub fn timestamp_ms(self, timestamp_ms: i64) -> Self {
        Self { timestamp_ms: Some(timestamp_ms), ..self }
    }

    /// Sets the partition, whatever the key.
    pub fn partition(self, partition: u32) -> Self {
        Self { partition: Some(partition), ..self }
    }
}

/// Where a record is stored, durably.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// The record's partition.
    pub partition: u32,
    /// Its place there.
    pub offset: i64,
}

/// The first offset of a batch, or why it has none.
pub(super) type Outcome = Result<i64, Error>;
/// All the records of a batch wait on the same one.
pub(super) type SharedOutcome = Shared<oneshot::Receiver<Outcome>>;

/// Resolves when its record is stored or has failed. Dropping it does not stop the record, and
/// [`Producer::flush`](super::Producer::flush) reports failures too.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub(super) batch: SharedOutcome,
    pub(super) partition: u32,
    /// The record's place in its batch.
    pub(super) index: u32,
}

impl Future for Delivery {
    type Output = Result<Receipt, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.batch.poll_unpin(context).map(|outcome| {
            let base_offset = outcome.map_err(|_| Error::Unconfirmed(Error::Stopped.into()))??;
            let offset = base_offset.wrapping_add(self.index.into());
            Ok(Receipt { partition: self.partition, offset })
        })
    }
}
