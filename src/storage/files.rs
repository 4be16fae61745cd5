//! The data directory, with errors that name the file and the steps that make a change durable.

use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use super::StorageError;
use super::error::{Context, Result};
use super::format::Magic;
use super::index::{IndexSummary, IndexWriter};
use super::segment::SegmentInfo;
use crate::runtime::{BLOCK_BYTES, Disk, File, aligned_buffer};

/// Ends the name of a file that is not complete yet. Such files are removed at start-up.
pub(super) const TEMPORARY_SUFFIX: &str = ".tmp";
const BLOCK_READ_ATTEMPTS: usize = 3;
const DIRECTORY: &str = "the data directory";
/// Twice the largest segment that a broker writes.
pub(super) const JOURNAL_BYTES_MAX: u64 = 128 << 20;
/// Two copies of the largest FlatBuffer, each with its header.
const CHECKPOINT_BYTES_MAX: u64 = 2 * ((2 << 30) + BLOCK_BYTES as u64);
/// How much of a longer file is read, for the sake of its first copy.
const CHECKPOINT_FRONT_BYTES: u64 = 128 << 20;

/// What a file is, which limits how much of it is read: its length can be damaged too.
#[derive(Clone, Copy)]
pub(super) enum FileKind {
    Layout,
    Checkpoint,
    Journal,
    Sealed { file_bytes: u64 },
}

impl FileKind {
    fn wanted_bytes(self, length: u64) -> u64 {
        match self {
            Self::Layout => length.min(2 * BLOCK_BYTES as u64),
            Self::Checkpoint if length <= CHECKPOINT_BYTES_MAX => length,
            Self::Checkpoint => CHECKPOINT_FRONT_BYTES,
            Self::Journal => length.min(JOURNAL_BYTES_MAX),
            Self::Sealed { file_bytes } => length.min(file_bytes),
        }
    }
}

/// What [`NamedFile::read_all`] got.
#[derive(Default)]
pub(super) struct FileContent {
    /// Blocks that the device cannot read are zeros, which no checksum accepts.
    pub(super) bytes: Bytes,
    /// Where the last such block ends, or 0.
    pub(super) unreadable_end: usize,
}

#[derive(Clone)]
pub(super) struct Files(pub(super) Arc<dyn Disk>);

impl Files {
    pub(super) async fn list(&self) -> Result<Vec<String>> {
        let mut names = self.0.list().await.context("list", DIRECTORY)?;
        names.sort_unstable();
        Ok(names)
    }

    pub(super) async fn sync(&self) -> Result<()> {
        self.0.sync().await.context("flush", DIRECTORY)
    }

    pub(super) async fn free_bytes(&self) -> Result<u64> {
        self.0.free_bytes().await.context("measure", DIRECTORY)
    }

    pub(super) async fn open(&self, name: impl Display) -> Result<NamedFile> {
        let name = name.to_string();
        let file = match self.0.open(&name).await {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                return Err(StorageError::damaged(name, "it is missing"));
            }
            opened => opened.context("open", &name)?,
        };
        Ok(NamedFile { name: name.into(), file })
    }

    /// Creates a file to be given `name` by [`Self::publish`].
    pub(super) async fn create_temporary(&self, name: impl Display) -> Result<NamedFile> {
        let name = format!("{name}{TEMPORARY_SUFFIX}");
        let file = self.0.create(&name).await.context("create", &name)?;
        Ok(NamedFile { name: name.into(), file })
    }

    /// Durably renames a file whose content is durable already.
    pub(super) async fn publish(&self, file: NamedFile, name: impl Display) -> Result<NamedFile> {
        let name = name.to_string();
        self.0.rename(&file.name, &name).await.context("rename", &file.name)?;
        self.sync().await?;
        Ok(NamedFile { name: name.into(), ..file })
    }

    pub(super) async fn remove(&self, name: impl Display) -> Result<()> {
        let name = name.to_string();
        self.0.remove(&name).await.context("remove", name)
    }

    /// Atomically and durably gives a file new content, which is in whole blocks.
    pub(super) async fn replace(&self, name: impl Display, content: Vec<Bytes>) -> Result<()> {
        let file = self.create_temporary(&name).await?;
        file.write_durably_at(0, content).await?;
        self.publish(file, name).await.map(drop)
    }

    /// Replaces a file that all the data depends on. Each half of it is a copy.
    pub(super) async fn store(&self, name: impl Display, magic: Magic, body: &[u8]) -> Result<()> {
        self.replace(name, vec![magic.wrap(body); 2]).await
    }

    /// What each copy has of the body that [`Self::store`] was given.
    pub(super) async fn copies(
        &self,
        name: &str,
        magic: Magic,
        kind: FileKind,
    ) -> Result<[Result<Bytes>; 2]> {
        let content = self.open(name).await?.read_all(kind).await?.bytes;
        Ok([0, content.len() / 2].map(|start| magic.unwrap(name, content.slice(start..))))
    }

    /// The body that [`Self::store`] was given, from a copy that is intact.
    pub(super) async fn load(&self, name: &str, magic: Magic, kind: FileKind) -> Result<Bytes> {
        match self.copies(name, magic, kind).await? {
            [Ok(body), Ok(_)] => Ok(body),
            [Ok(body), Err(_)] | [Err(_), Ok(body)] => {
                tracing::warn!(
                    "one of the two copies in {name} is damaged, and the other is used. \
                     `streamflow check --repair` rewrites it"
                );
                Ok(body)
            }
            [Err(error @ StorageError::Version { .. }), Err(_)] => Err(error),
            [Err(_), Err(_)] => Err(StorageError::damaged(name, "neither of its copies is intact")),
        }
    }
}

/// A [`File`] whose errors say which it is.
#[derive(Clone)]
pub(super) struct NamedFile {
    pub(super) name: Rc<str>,
    file: Rc<dyn File>,
}

impl NamedFile {
    pub(super) async fn length(&self) -> Result<u64> {
        self.file.length().await.context("measure", &self.name)
    }

    pub(super) async fn read_at(&self, position: u64, length: usize) -> Result<Bytes> {
        self.file.read_at(position, length).await.context("read", &self.name)
    }

    /// The whole file, as far as one of its kind can reach.
    pub(super) async fn read_all(&self, kind: FileKind) -> Result<FileContent> {
        let length = kind.wanted_bytes(self.length().await?) as usize;
        let length = length.next_multiple_of(BLOCK_BYTES);
        match self.read_at(0, length).await {
            Err(error) if error.is_damage() => {}
            outcome => return Ok(FileContent { bytes: outcome?, unreadable_end: 0 }),
        }
        let (mut content, mut unreadable_end) = (aligned_buffer(length), 0);
        for position in (0..length).step_by(BLOCK_BYTES) {
            match self.read_block(position as u64).await? {
                Some(block) => content.extend_from_slice(&block),
                None => unreadable_end = position + BLOCK_BYTES,
            }
            content.resize(position + BLOCK_BYTES, 0);
        }
        Ok(FileContent { bytes: content.freeze(), unreadable_end })
    }

    /// `None` if the device cannot read it.
    async fn read_block(&self, position: u64) -> Result<Option<Bytes>> {
        for _ in 0..BLOCK_READ_ATTEMPTS {
            match self.read_at(position, BLOCK_BYTES).await {
                Err(error) if error.is_damage() => {}
                block => return block.map(Some),
            }
        }
        Ok(None)
    }

    pub(super) async fn write_durably_at(&self, position: u64, buffers: Vec<Bytes>) -> Result<()> {
        self.file.write_durably_at(position, buffers).await.context("write", &self.name)
    }

    pub(super) async fn write_at(&self, position: u64, buffers: Vec<Bytes>) -> Result<()> {
        self.file.write_at(position, buffers).await.context("write", &self.name)
    }

    pub(super) async fn allocate(&self, position: u64, length: u64) -> Result<()> {
        self.file.allocate(position, length).await.context("grow", &self.name)
    }

    /// Ends a segment whose entries stop at `position` with its index, and makes all of it
    /// durable. Does nothing to a segment without batches, which is not worth keeping.
    pub(super) async fn seal(
        &self,
        info: &SegmentInfo,
        position: u32,
        index: IndexWriter,
    ) -> Result<Option<IndexSummary>, StorageError> {
        let Some((summary, blocks)) = index.finish(info.place(position)) else { return Ok(None) };
        // Reserving first keeps a full disk from showing up as a failed write.
        self.allocate(position.into(), blocks.len() as u64).await?;
        self.write_at(position.into(), vec![blocks]).await?;
        self.file.truncate(summary.file_bytes()).await.context("truncate", &self.name)?;
        self.file.sync().await.context("flush", &self.name)?;
        Ok(Some(summary))
    }
}
