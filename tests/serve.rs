//! `streamflow serve`: its settings, the reasons it refuses to start, and how it stops.
#![cfg(feature = "server")]

mod common;

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;

use common::client::*;
use common::{Server, await_addresses, scratch, streamflow};
use rustix::process::{Resource, Rlimit, setrlimit};
use streamflow::wire::{ErrorCode, v2};

/// A broker that runs in `directory` on free ports.
fn serve(directory: &Path, flags: &[&str]) -> Command {
    let mut command = streamflow();
    command.current_dir(directory).arg("serve").args(flags);
    command.env("STREAMFLOW_LISTEN", "127.0.0.1:0").env("STREAMFLOW_HTTP", "127.0.0.1:0");
    command.env("STREAMFLOW_STEF", "127.0.0.1:0").env("STREAMFLOW_CORES", "1");
    command
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// Starts a broker, and returns what becomes of a write to a new topic.
#[track_caller]
fn first_write(command: &mut Command) -> Result<i64, ErrorCode> {
    let mut broker = Running(command.stdout(Stdio::piped()).spawn().unwrap());
    let [address, ..] = await_addresses(&mut broker.0).expect("the broker must start");
    Client::connect(&address).append("t", 0, batch(&["x"]))
}

#[track_caller]
fn assert_refuses(command: &mut Command, exit_code: i32, phrases: &[&str]) {
    let mut broker =
        Running(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    assert_eq!(await_addresses(&mut broker.0), None, "the broker must not start");
    let message = std::io::read_to_string(broker.0.stderr.take().unwrap()).unwrap();
    assert_eq!(broker.0.wait().unwrap().code(), Some(exit_code), "{message}");
    for phrase in phrases {
        assert!(message.contains(phrase), "no {phrase:?} in: {message}");
    }
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file_which_beats_the_default() {
    let home = scratch();
    fs::write(home.path().join("s.toml"), "data-dir = 'file'").unwrap();
    let assert_uses = |command: &mut Command, name: &str| {
        assert!(!home.path().join(name).exists());
        assert_eq!(first_write(command), Ok(0));
        assert!(home.path().join(name).is_dir(), "{name}");
    };
    let mut command = serve(home.path(), &[]);
    assert_uses(&mut command, "data");
    assert_uses(command.env("STREAMFLOW_CONFIG", "s.toml"), "file");
    assert_uses(command.env("STREAMFLOW_DATA_DIR", "variable"), "variable");
    assert_uses(command.args(["--data-dir", "flag"]), "flag");
}

#[test]
fn a_file_works_however_it_was_saved() {
    let clean =
        "# Settings\n\ndata-dir = \"my data\"\nmemory = \"256MiB\"\nauto-create-topics = false\n";
    for text in [
        clean.to_owned(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        "DATA_DIR='my data'\nMemory = 268435456\n\tauto_create_topics = 'No' # why".to_owned(),
    ] {
        let home = scratch();
        fs::write(home.path().join("s.toml"), &text).unwrap();
        let outcome = first_write(&mut serve(home.path(), &["--config", "s.toml"]));
        assert_eq!(outcome, Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION), "{text:?}");
        assert!(home.path().join("my data").is_dir(), "{text:?}");
    }
}

#[test]
fn a_mistake_in_the_file_is_named_and_nothing_is_created() {
    let home = scratch();
    let mut command = serve(home.path(), &["--config", "s.toml"]);
    assert_refuses(&mut command, 1, &["cannot read s.toml"]);
    for (text, phrase) in [
        ("memroy = '1GiB'", "\"memroy\" is not a setting"),
        ("[serve]\nmemory = '1GiB'", "\"serve\" is not a setting"),
        ("memory = 'plenty'", "memory cannot be \"plenty\""),
        ("cores = [1]", "cores must be"),
        ("data-dir = 'a'\ndata_dir = 'b'", "set twice"),
        ("\nmemory = 1GiB", "line 2"),
    ] {
        fs::write(home.path().join("s.toml"), text).unwrap();
        assert_refuses(&mut command, 1, &["s.toml", phrase]);
    }
    assert_eq!(fs::read_dir(home.path()).unwrap().count(), 1);
}

#[test]
fn a_setting_that_cannot_work_is_named() {
    let home = scratch();
    for (flags, exit_code, phrase) in [
        (["--memory", "lots"], 2, "--memory"),
        (["--listen", "9092"], 2, "--listen"),
        (["--memory", "127MiB"], 1, "--memory 128MiB or more"),
        (["--cores", "0"], 1, "--cores must be"),
        (["--cores", "99999"], 1, "--cores is 99999"),
        (["--data-dir", env!("CARGO_BIN_EXE_streamflow")], 1, "as the data directory"),
    ] {
        assert_refuses(&mut serve(home.path(), &flags), exit_code, &[phrase]);
    }
}

#[test]
fn a_directory_takes_one_broker_at_a_time() {
    let server = Server::start(&["--cores", "1"]);
    assert_eq!(server.connect().append("t", 0, batch(&["a"])), Ok(0));
    assert_refuses(&mut serve(&server.data_dir(), &["--data-dir", "."]), 1, &["in use"]);
    assert_eq!(server.connect().append("t", 0, batch(&["b"])), Ok(1));
    assert_eq!(server.connect().read_all("t", 0), ["a", "b"]);
}

#[test]
fn a_directory_in_memory_needs_a_setting() {
    let home = tempfile::tempdir_in("/dev/shm").unwrap();
    let mut command = serve(home.path(), &["--memory", "128MiB", "--disk-reserve", "0"]);
    assert_refuses(&mut command, 1, &["tmpfs", "--allow-tmpfs"]);

    command.arg("--allow-tmpfs");
    let mut direct = fs::File::options();
    direct.write(true).create(true).custom_flags(libc::O_DIRECT);
    // Before Linux 6.6, tmpfs has no direct I/O.
    match direct.open(home.path().join("direct")) {
        Ok(_) => assert_eq!(first_write(&mut command), Ok(0)),
        Err(_) => assert_refuses(&mut command, 1, &["O_DIRECT"]),
    }
}

#[test]
fn a_low_resource_limit_is_reported_with_its_remedy() {
    for (resource, limit, phrases) in [
        (Resource::Memlock, 64 << 10, ["locked memory", "ulimit -l"]),
        (Resource::Nofile, 100, ["open files", "ulimit -Hn"]),
    ] {
        let home = scratch();
        let mut command = serve(home.path(), &[]);
        let limit = Rlimit { current: Some(limit), maximum: Some(limit) };
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(move || Ok(setrlimit(resource, limit)?)) };
        assert_refuses(&mut command, 1, &phrases);
    }
}

#[test]
fn a_port_in_use_is_reported_with_its_flag() {
    let home = scratch();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    for flag in ["--listen", "--http", "--stef"] {
        assert_refuses(&mut serve(home.path(), &[flag, &address]), 1, &[&address, flag, "in use"]);
    }
}

#[test]
fn sigterm_answers_every_write_that_it_stores() {
    let mut server = Server::start(&["--cores", common::two_cores()]);
    server.create_topic("t", 4);
    let (mut idle, mut waiting) = (server.connect(), server.connect());
    idle.call(&v2::Hello::default());
    waiting.send(&v2::Fetch { wait_ms_max: 30_000, ..fetch("t", [(3, 0)]) });

    let (under_way, writers_under_way) = mpsc::channel();
    let write = |partition| {
        let (mut client, under_way) = (server.connect(), under_way.clone());
        let mut stream = client.stream.try_clone().unwrap();
        let request = move |n| frame(&produce("t", [(partition, batch(&[value(n, 500)]))]));
        std::thread::spawn(move || (0..200_000).try_for_each(|n| stream.write_all(&request(n))));
        std::thread::spawn(move || {
            let mut count = 0;
            while let Ok(reply) = client.try_receive::<v2::Produce>() {
                assert_eq!(outcomes(reply), [Ok(count as i64)]);
                count += 1;
                if count == 100 {
                    under_way.send(()).unwrap();
                }
            }
            // This stops the sender. It fails if the broker has reset the connection already.
            let _ = client.stream.shutdown(std::net::Shutdown::Both);
            count
        })
    };
    let writers = [0, 1, 2].map(write);
    drop(under_way);
    assert_eq!(writers_under_way.iter().take(3).count(), 3);
    assert_eq!(server.stop().code(), Some(0));
    idle.expect_end();
    waiting.expect_end();

    server.restart();
    for (partition, writer) in (0..).zip(writers) {
        let acknowledged: Vec<_> = (0..writer.join().unwrap()).map(|n| value(n, 500)).collect();
        let stored = server.connect().read_all("t", partition);
        assert_eq!(stored.len(), acknowledged.len());
        assert!(stored == acknowledged);
    }
}

#[test]
fn a_disk_below_its_reserve_refuses_records_and_still_serves_them() {
    let mut server = Server::start(&["--cores", "1"]);
    assert_eq!(server.connect().append("t", 0, batch(&["kept"])), Ok(0));
    server.flags.push("--disk-reserve=1000PB".to_owned());
    server.restart();
    assert_eq!(server.connect().append("t", 0, batch(&["refused"])), Err(ErrorCode(12)));
    assert_eq!(server.connect().read_all("t", 0), ["kept"]);

    server.flags.pop();
    server.restart();
    assert_eq!(server.connect().append("t", 0, batch(&["next"])), Ok(1));
}

/// A core that returned to glommio's reactor could be put to sleep there for good.
#[test]
fn a_core_uses_no_ring_but_its_own() {
    let server = Server::smallest();
    let submission_counts = || {
        let files = std::fs::read_dir(format!("/proc/{}/fdinfo", server.pid())).unwrap();
        let tail = |file: std::fs::DirEntry| {
            let text = std::fs::read_to_string(file.path()).ok()?;
            Some((file.path(), text.lines().find(|line| line.starts_with("SqTail"))?.to_owned()))
        };
        std::collections::BTreeSet::from_iter(files.flatten().filter_map(tail))
    };
    let (before, mut client) = (submission_counts(), server.connect());
    for _ in 0..10 {
        client.assert_served(&[100]);
        std::thread::sleep(std::time::Duration::from_millis(30));
    }
    let changed = submission_counts()
        .into_iter()
        .filter(|now| before.iter().any(|then| then.0 == now.0 && then.1 != now.1));
    assert!(before.len() > 1 && changed.count() <= 1);
}
