//! What can go wrong in storage.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::{PartitionKey, SequenceError};

pub(super) type Result<T, E = StorageError> = std::result::Result<T, E>;

/// A fault of the disk, or of what is on it.
#[derive(Clone, Debug, thiserror::Error)]
pub enum StorageError {
    /// The operating system refused or failed.
    #[error("cannot {action} {file}: {cause}")]
    Io {
        /// What was tried.
        action: &'static str,
        /// Its name in the data directory.
        file: String,
        /// The system's error.
        cause: Arc<io::Error>,
    },
    /// A file's structure is not as it was written. Trying again does not help.
    #[error("{file} is damaged: {what}")]
    Damaged {
        /// Its name in the data directory.
        file: String,
        /// What was found.
        what: String,
    },
    /// Some records fail their checksums, or their part of an index does. Others stay readable.
    #[error("{file} is damaged at offsets {} to {} of {key}", offsets.start, offsets.end - 1)]
    DamagedRecords {
        /// Its name in the data directory.
        file: String,
        /// Whose records they are.
        key: PartitionKey,
        /// They are within this range.
        offsets: Range<i64>,
    },
    /// A file is from another release.
    #[error("{file} has format version {version}, which this release cannot read")]
    Version {
        /// Its name in the data directory.
        file: String,
        /// The version that it has.
        version: u32,
    },
}

impl StorageError {
    pub(super) fn damaged(file: impl ToString, what: impl ToString) -> Self {
        Self::Damaged { file: file.to_string(), what: what.to_string() }
    }

    /// Whether stored bytes are wrong, gone or unreadable, so that trying again does not help.
    pub fn is_damage(&self) -> bool {
        match self {
            Self::Damaged { .. } | Self::DamagedRecords { .. } => true,
            Self::Io { action: "read", cause, .. } => {
                matches!(cause.raw_os_error(), Some(libc::EIO | libc::EBADMSG | libc::ENODATA))
            }
            _ => false,
        }
    }

    /// Says which records cannot be read because of damage to a file's structure.
    pub(super) fn affecting(self, key: PartitionKey, offsets: Range<i64>) -> Self {
        match self {
            Self::Damaged { file, .. } => Self::DamagedRecords { file, key, offsets },
            other => other,
        }
    }

    /// Whether the disk failed to change something, for another reason than lack of space.
    pub(super) fn is_failed_write(&self) -> bool {
        matches!(self, Self::Io { action, .. } if !matches!(*action, "read" | "open"))
            && !self.is_out_of_space()
    }

    pub(super) fn is_out_of_space(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io { cause, .. } if matches!(cause.kind(), StorageFull | QuotaExceeded))
    }
}

/// Adds to an I/O error what was being done, and to which file.
pub(super) trait Context<T> {
    fn context(self, action: &'static str, file: impl ToString) -> Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn context(self, action: &'static str, file: impl ToString) -> Result<T> {
        self.map_err(|cause| StorageError::Io {
            action,
            file: file.to_string(),
            cause: cause.into(),
        })
    }
}

/// Why a batch was not appended. Nothing of it was stored.
#[derive(Clone, Debug, thiserror::Error)]
pub enum AppendError {
    /// It is out of its producer's order.
    #[error(transparent)]
    Sequence(#[from] SequenceError),
    /// The disk is down to its reserve. It can be tried again once space is freed.
    #[error("the disk is nearly full")]
    Full,
    /// An earlier write failed, and the log takes no more until it is opened again.
    #[error(transparent)]
    Failed(#[from] StorageError),
}
