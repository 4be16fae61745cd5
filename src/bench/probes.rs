//! The yardsticks for reading: how fast the disk gives bytes, and how fast loopback carries them.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::thread;
use std::time::Instant;

use bytes::BytesMut;
use rustix::thread::{CpuSet, sched_setaffinity};

use super::figures::Figures;
use crate::runtime::aligned_buffer;

const CHUNK_BYTES: usize = 1 << 20;
const READS_IN_FLIGHT: u64 = 4;

/// Creates a file for direct I/O.
pub(super) fn create_direct(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create_new(true).custom_flags(libc::O_DIRECT).open(path)
}

/// Writes a file of about `bytes`, then times reading it with direct I/O on `cores`.
pub(super) fn disk_reads(directory: &Path, bytes: u64, cores: CpuSet) -> io::Result<Figures> {
    let chunks = bytes.div_ceil(CHUNK_BYTES as u64);
    let mut file = create_direct(&directory.join("probe"))?;
    let content = random_chunk();
    (0..chunks).try_for_each(|_| file.write_all(&content))?;
    file.sync_all()?;

    let read = |first: u64, mut buffer: BytesMut| {
        sched_setaffinity(None, &cores)?;
        (first..chunks)
            .step_by(READS_IN_FLIGHT as usize)
            .try_for_each(|chunk| file.read_exact_at(&mut buffer, chunk * CHUNK_BYTES as u64))
    };
    let buffers: Vec<_> = (0..READS_IN_FLIGHT).map(|first| (first, random_chunk())).collect();
    let start = Instant::now();
    thread::scope(|scope| {
        let spawn = |(first, buffer)| scope.spawn(move || read(first, buffer));
        buffers.into_iter().map(spawn).collect::<Vec<_>>().into_iter().try_for_each(join)
    })?;
    Ok(rate(chunks, start))
}

/// Times sending about `bytes` over one connection, from `cores` to this thread.
pub(super) fn loopback(bytes: u64, cores: CpuSet) -> io::Result<Figures> {
    let chunks = bytes.div_ceil(CHUNK_BYTES as u64);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut receiver = TcpStream::connect(listener.local_addr()?)?;
    let (mut sender, _) = listener.accept()?;
    let (content, mut buffer) = (random_chunk(), random_chunk());
    let start = Instant::now();
    thread::scope(|scope| {
        let sending = scope.spawn(move || {
            sched_setaffinity(None, &cores)?;
            (0..chunks).try_for_each(|_| sender.write_all(&content))
        });
        let received = (0..chunks).try_for_each(|_| receiver.read_exact(&mut buffer));
        drop(receiver);
        join(sending).and(received)
    })?;
    Ok(rate(chunks, start))
}

fn join(thread: thread::ScopedJoinHandle<'_, io::Result<()>>) -> io::Result<()> {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn random_chunk() -> BytesMut {
    let mut chunk = aligned_buffer(CHUNK_BYTES);
    chunk.resize(CHUNK_BYTES, 0);
    fastrand::fill(&mut chunk);
    chunk
}

fn rate(chunks: u64, start: Instant) -> Figures {
    let seconds = start.elapsed().as_secs_f64();
    let megabytes = (chunks * CHUNK_BYTES as u64) as f64 / 1e6;
    Figures::from([
        ("seconds".into(), seconds),
        ("megabytes_per_second".into(), megabytes / seconds),
    ])
}
