//! Faults that take random seeds long to find, each brought about on purpose.

use std::time::Duration;

use bytes::Bytes;
use streamflow::broker::{Appends, Broker, Fetch, FetchTarget, NewTopic, PartitionRef, Settings};
use streamflow::record::BatchBuilder;
use streamflow::runtime;
use streamflow::runtime::sim::{Crash, Operation, Simulation};

async fn start(simulation: &Simulation, shard_count: usize) -> Broker {
    let mut settings = Settings::new(shard_count, 1 << 30).unwrap();
    settings.storage.segment_bytes = 1 << 20;
    settings.storage.disk_reserve_bytes = 0;
    settings.storage.cleaning_delay = Duration::from_millis(100);
    let (shards, starting) = Broker::start(settings, simulation.disk());
    shards.into_iter().for_each(|shard| runtime::spawn(shard.run()));
    starting.await.unwrap()
}

fn partition(broker: &Broker, number: i32) -> PartitionRef {
    broker.catalog().topic("t").unwrap().partition(number).unwrap()
}

/// Starts a broker, and reads the batch at `offset` of partition 0 if there is one.
async fn read_first(simulation: &Simulation, shard_count: usize, offset: i64) -> Vec<Bytes> {
    let broker = start(simulation, shard_count).await;
    let target = FetchTarget { tag: 0, partition: partition(&broker, 0), offset, bytes_max: 1 };
    let fetch =
        Fetch { targets: vec![target], bytes_min: 1, bytes_max: 1, wait_max: Duration::ZERO };
    let mut fetched = broker.fetch(fetch, &broker.memory(0).replies).await.unwrap();
    fetched.partitions.remove(0).1.unwrap().batches
}

#[test]
fn a_shared_segment_outlives_a_shard_whose_checkpoint_fails() {
    let simulation = Simulation::new(0);
    let fill_one_segment = async {
        let broker = start(&simulation, 1).await;
        let config = Default::default();
        let new = NewTopic { name: "t".into(), partition_count: 2, replication_factor: 1, config };
        let (topic, mut appends) = (broker.create_topic(new).await.unwrap(), Appends::default());
        for number in [0, 0, 1] {
            let mut batch = BatchBuilder::default();
            batch.push(1, None, Some(&[7; 100_000]), &[]);
            appends.push(&topic, number, batch.finish(None).unwrap());
        }
        assert!(broker.append(appends, None).durable().await.iter().all(Result::is_ok));
        broker.shutdown().await.unwrap();
    };
    simulation.block_on(fill_one_segment).unwrap();
    simulation.crash(Crash::Kill);

    // The first shard rewrites its part and cannot say so. Then the second has no use for the file.
    let let_go_in_turn = async {
        let broker = start(&simulation, 2).await;
        simulation
            .disk()
            .fail_when(|_, name| name.starts_with("000-") && name.contains("checkpoint"));
        for number in [0, 1] {
            let trim = vec![(partition(&broker, number), Some(1))];
            assert!(broker.delete_records(trim).await.unwrap()[0].is_ok());
            runtime::sleep(Duration::from_secs(5)).await;
            assert!(broker.health().await.is_err());
        }
    };
    simulation.block_on(let_go_in_turn).unwrap();
    simulation.disk().stop_failing();
    simulation.crash(Crash::Kill);

    assert_eq!(simulation.block_on(read_first(&simulation, 2, 1)).unwrap().len(), 1);
}

#[test]
fn what_recovery_keeps_of_a_failed_write_outlives_a_power_loss() {
    let mut kept_count = 0;
    for seed in 0..200 {
        let simulation = Simulation::new(seed);
        let fail_a_write = async {
            let broker = start(&simulation, 1).await;
            let (topic, mut appends) =
                (broker.topic_for_writing("t").await.unwrap(), Appends::default());
            let mut batch = BatchBuilder::default();
            batch.push(1, None, Some(&[7; 1000]), &[]);
            appends.push(&topic, 0, batch.finish(None).unwrap());
            simulation.disk().fail_when(|operation, _| operation == Operation::WriteDurably);
            assert!(broker.append(appends, None).durable().await[0].is_err());
        };
        simulation.block_on(fail_a_write).unwrap();
        simulation.disk().stop_failing();

        let shown = [Crash::Kill, Crash::PowerLoss].map(|crash| {
            simulation.crash(crash);
            simulation.block_on(read_first(&simulation, 1, 0)).unwrap()
        });
        assert_eq!(shown[0], shown[1], "seed {seed}");
        kept_count += shown[0].len();
    }
    assert!(kept_count > 0, "no failed write was ever kept");
}
