use std::collections::BTreeSet;
use std::future::pending;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use proptest::prelude::*;

use super::outcomes;
use crate::runtime::sim::{Crash, Operation, Simulation};
use crate::runtime::{BLOCK_BYTES, Disk, File, aligned_buffer, sleep, spawn};

const BLOCK: u64 = BLOCK_BYTES as u64;

fn blocks(fill: u8, count: usize) -> Vec<Bytes> {
    let mut buffer = aligned_buffer(count * BLOCK_BYTES);
    buffer.resize(count * BLOCK_BYTES, fill);
    vec![buffer.freeze()]
}

fn done<T>(sim: &Simulation, operation: impl Future<Output = io::Result<T>>) -> T {
    sim.block_on(operation).unwrap().unwrap()
}

fn error<T>(sim: &Simulation, operation: impl Future<Output = io::Result<T>>) -> io::Error {
    sim.block_on(operation).unwrap().err().expect("the operation fails")
}

/// A file whose name and contents, `count` blocks of `fill`, are durable.
fn durable_file(sim: &Simulation, name: &str, fill: u8, count: usize) -> Rc<dyn File> {
    let file = done(sim, sim.disk().create(name));
    done(sim, file.write_durably_at(0, blocks(fill, count)));
    done(sim, sim.disk().sync());
    file
}

/// For each block, the digits that its sectors are filled with: "1 12" has its second block torn.
fn picture(sim: &Simulation, name: &str) -> String {
    let Some(contents) = sim.disk().contents(name) else { return "missing".into() };
    assert!(contents.chunks(512).all(|sector| sector[1..] == sector[..511]));
    let digits = |block: &[u8]| {
        let fills: BTreeSet<_> = block.chunks(512).map(|sector| sector[0]).collect();
        fills.iter().map(u8::to_string).collect::<String>()
    };
    contents.chunks(BLOCK_BYTES).map(digits).collect::<Vec<_>>().join(" ")
}

/// Checks what can become of a file of one durable block of ones, through `scenario` and `crash`.
#[track_caller]
fn assert_fates(crash: Crash, expected: &[&str], scenario: impl Fn(&Simulation, &Rc<dyn File>)) {
    let fates = outcomes(|sim| {
        scenario(sim, &durable_file(sim, "a", 1, 1));
        sim.crash(crash);
        picture(sim, "a")
    });
    assert_eq!(fates, expected.iter().map(ToString::to_string).collect());
}

#[test]
fn an_unflushed_write_is_kept_lost_or_torn() {
    let overwrite =
        |sim: &Simulation, file: &Rc<dyn File>| done(sim, file.write_at(0, blocks(2, 1)));
    assert_fates(Crash::PowerLoss, &["1", "12", "2"], overwrite);
    assert_fates(Crash::Kill, &["2"], overwrite);
    assert_fates(Crash::PowerLoss, &["1", "12", "2"], |sim, file| {
        overwrite(sim, file);
        sim.crash(Crash::Kill);
    });
    assert_fates(Crash::PowerLoss, &["2"], |sim, file| {
        overwrite(sim, file);
        done(sim, file.sync());
    });
}

#[test]
fn length_and_data_are_lost_apart() {
    assert_fates(Crash::PowerLoss, &["1", "1 0", "1 02", "1 2"], |sim, file| {
        done(sim, file.write_at(BLOCK, blocks(2, 1)));
    });
    assert_fates(Crash::PowerLoss, &["1", "1 0"], |sim, file| {
        done(sim, file.allocate(0, 2 * BLOCK));
    });
    assert_fates(Crash::PowerLoss, &["", "1"], |sim, file| done(sim, file.truncate(0)));
    assert_fates(Crash::PowerLoss, &["", "1"], |sim, _| drop(done(sim, sim.disk().create("a"))));
}

#[test]
fn a_durable_write_saves_only_itself() {
    assert_fates(Crash::PowerLoss, &["1 3", "12 3", "2 3"], |sim, file| {
        done(sim, file.write_at(0, blocks(2, 2)));
        done(sim, file.write_durably_at(BLOCK, blocks(3, 1)));
    });
    assert_fates(Crash::PowerLoss, &["0 3", "1 3"], |sim, file| {
        done(sim, file.truncate(0));
        done(sim, file.write_durably_at(BLOCK, blocks(3, 1)));
    });
}

#[test]
fn a_sync_does_not_cover_a_write_under_way() {
    assert_fates(Crash::PowerLoss, &["1", "12", "2"], |sim, file| {
        done(sim, futures_util::future::try_join(file.write_at(0, blocks(2, 1)), file.sync()));
    });
}

#[test]
fn a_write_under_way_lands_in_part_in_a_kill() {
    assert_fates(Crash::Kill, &["1", "12", "2"], |_, file| {
        assert!(file.write_durably_at(0, blocks(2, 1)).now_or_never().is_none());
    });
}

#[test]
fn a_dropped_write_can_land_after_a_later_one() {
    assert_fates(Crash::Kill, &["2", "3"], |sim, file| {
        assert!(file.write_at(0, blocks(2, 1)).now_or_never().is_none());
        done(sim, file.write_at(0, blocks(3, 1)));
        sim.block_on(sleep(Duration::from_secs(1))).unwrap();
    });
}

#[test]
fn destructors_cannot_reach_the_disk() {
    assert_fates(Crash::Kill, &["1"], |sim, file| {
        let guard = scopeguard::guard((sim.disk(), file.clone()), |(disk, file)| {
            file.write_durably_at(0, blocks(2, 1)).now_or_never();
            disk.remove("a").now_or_never();
        });
        spawn(async move {
            let _guard = guard;
            pending().await
        });
        sim.crash(Crash::Kill);
        sim.block_on(sleep(Duration::from_secs(1))).unwrap();
    });
}

#[test]
fn unsynced_names_are_kept_or_lost_one_by_one() {
    let listings = |synced: bool| {
        outcomes(|sim| {
            let disk = sim.disk();
            durable_file(sim, "old", 1, 1);
            done(sim, disk.create("new"));
            done(sim, disk.remove("old"));
            if synced {
                done(sim, disk.sync());
            }
            sim.crash(Crash::PowerLoss);
            disk.file_names().join(" ")
        })
    };
    assert_eq!(listings(false), ["", "new", "new old", "old"].map(String::from).into());
    assert_eq!(listings(true), ["new".to_owned()].into());
}

#[test]
fn a_rename_is_atomic() {
    let fates = outcomes(|sim| {
        durable_file(sim, "a", 1, 1);
        durable_file(sim, "b", 2, 1);
        done(sim, sim.disk().rename("b", "a"));
        sim.crash(Crash::PowerLoss);
        format!("{}, {}", picture(sim, "a"), picture(sim, "b"))
    });
    assert_eq!(fates, ["1, 2", "2, missing"].map(String::from).into());
}

#[test]
fn a_failed_change_may_have_been_made() {
    assert_fates(Crash::Kill, &["1", "12", "2"], |sim, file| {
        sim.disk().fail_when(|operation, name| (operation, name) == (Operation::Write, "a"));
        assert_eq!(error(sim, file.write_at(0, blocks(2, 1))).raw_os_error(), Some(libc::EIO));
    });
    assert_fates(Crash::Kill, &["1", "missing"], |sim, _| {
        sim.disk().fail_when(|_, _| true);
        error(sim, sim.disk().remove("a"));
    });
}

#[test]
fn a_second_sync_does_not_make_up_for_a_failed_one() {
    assert_fates(Crash::PowerLoss, &["1", "12", "2"], |sim, file| {
        done(sim, file.write_at(0, blocks(2, 1)));
        sim.disk().fail_when(|_, _| true);
        error(sim, file.sync());
        sim.disk().stop_failing();
        done(sim, file.sync());
        assert_eq!(picture(sim, "a"), "2");
    });
}

#[test]
fn lying_flushes_save_nothing() {
    assert_fates(Crash::PowerLoss, &["1", "12", "2"], |sim, file| {
        sim.disk().lie_about(&[Operation::WriteDurably, Operation::SyncFile]);
        done(sim, file.write_durably_at(0, blocks(2, 1)));
        done(sim, file.sync());
    });
    assert_fates(Crash::PowerLoss, &["1", "missing"], |sim, _| {
        sim.disk().lie_about(&[Operation::SyncDirectory]);
        done(sim, sim.disk().remove("a"));
        done(sim, sim.disk().sync());
    });
}

#[test]
fn a_full_disk_takes_writes_only_where_space_is_reserved() {
    let sim = &Simulation::new(0);
    let disk = sim.disk();
    let file = durable_file(sim, "a", 1, 1);
    done(sim, file.allocate(0, 3 * BLOCK));
    disk.set_capacity_bytes(4 * BLOCK);
    assert_eq!(done(sim, disk.free_bytes()), BLOCK);
    assert_eq!(error(sim, file.allocate(0, 5 * BLOCK)).kind(), ErrorKind::StorageFull);
    disk.set_capacity_bytes(0);
    assert_eq!(error(sim, file.write_at(9 * BLOCK, blocks(2, 1))).kind(), ErrorKind::StorageFull);
    done(sim, file.write_at(0, blocks(2, 3)));

    disk.set_capacity_bytes(4 * BLOCK);
    done(sim, disk.remove("a"));
    done(sim, disk.sync());
    assert_eq!(done(sim, file.read_at(0, BLOCK_BYTES)), blocks(2, 1)[0]);
    assert!(disk.used_bytes() >= 3 * BLOCK);
    drop(file);
    assert_eq!(done(sim, disk.free_bytes()), 4 * BLOCK);
}

#[test]
fn a_flipped_bit_stays_flipped() {
    let sim = &Simulation::new(0);
    durable_file(sim, "a", 1, 2);
    sim.disk().flip_bit("a", 5000, 2);
    sim.crash(Crash::PowerLoss);
    let mut expected = vec![1; 2 * BLOCK_BYTES];
    expected[5000] = 5;
    assert_eq!(sim.disk().contents("a").unwrap(), expected);
}

#[test]
fn a_completed_write_lets_go_of_its_buffers() {
    let sim = &Simulation::new(0);
    let (file, buffers) = (durable_file(sim, "a", 1, 1), blocks(2, 1));
    done(sim, file.write_at(0, buffers.clone()));
    assert!(buffers[0].is_unique());
}

#[test]
fn a_missing_file_is_not_found() {
    let sim = &Simulation::new(0);
    let disk = sim.disk();
    assert_eq!(error(sim, disk.open("a")).kind(), ErrorKind::NotFound);
    assert_eq!(error(sim, disk.rename("a", "b")).kind(), ErrorKind::NotFound);
    assert_eq!(error(sim, disk.remove("a")).kind(), ErrorKind::NotFound);
}

#[test]
#[should_panic(expected = "unaligned buffer address")]
fn an_unaligned_buffer_is_caught() {
    let sim = &Simulation::new(0);
    let buffer = blocks(1, 2)[0].slice(1..=BLOCK_BYTES);
    done(sim, durable_file(sim, "a", 1, 1).write_at(0, vec![buffer]));
}

proptest! {
    #![proptest_config(crate::testing::seeded(100))]

    #[test]
    fn a_file_reads_like_a_vector(
        seed: u64,
        steps in prop::collection::vec((0..4u8, 0..12usize, 1..5usize, 1..=255u8), 1..20),
    ) {
        let sim = &Simulation::new(seed);
        let file = durable_file(sim, "a", 0, 0);
        let mut model = Vec::new();
        for (kind, block, count, fill) in steps {
            let (start, end) = (block * BLOCK_BYTES, (block + count) * BLOCK_BYTES);
            match kind {
                0 => {
                    let buffers = [blocks(fill, 1), blocks(fill, count - 1)].concat();
                    done(sim, file.write_at(start as u64, buffers));
                    model.resize(model.len().max(end), 0);
                    model[start..end].fill(fill);
                }
                1 => {
                    done(sim, file.allocate(start as u64, (end - start) as u64));
                    model.resize(model.len().max(end), 0);
                }
                2 => {
                    done(sim, file.truncate(start as u64));
                    model.resize(start, 0);
                }
                _ => {
                    let read = done(sim, file.read_at(start as u64, end - start));
                    prop_assert!(read == model[start.min(model.len())..end.min(model.len())]);
                }
            }
            prop_assert_eq!(done(sim, file.length()), model.len() as u64);
        }
        done(sim, file.sync());
        sim.crash(Crash::PowerLoss);
        prop_assert!(sim.disk().contents("a").unwrap() == model);
    }
}
