//! A client that creates, grows, deletes and re-creates the topic of one name.

use std::collections::BTreeMap;

use streamflow::broker::{Broker, BrokerError, NewTopic, TopicChange};

use crate::model::Intent;
use crate::world::{Event, World, new_rng, pause};

/// Makes sure that the topic exists, and otherwise changes it up to `changes_max` times.
pub async fn administer(world: &World, broker: &Broker, name: &str, changes_max: u32) {
    let mut rng = new_rng();
    let mut changes = 0..rng.u32(..=changes_max);
    loop {
        let partition_count = world.topics.borrow().partition_count(name);
        let intent = match partition_count {
            None => Intent::Create(rng.u32(1..=4)),
            Some(_) if changes.next().is_none() => return,
            Some(count) if rng.bool() => Intent::Grow(count + rng.u32(1..=2)),
            Some(_) => Intent::Delete,
        };
        if partition_count.is_some() {
            pause(&mut rng).await;
        }
        world.topics.borrow_mut().intend(name, intent);
        let outcome = carry_out(broker, name, intent).await;
        tracing::debug!("{intent:?} of topic {name}: {outcome:?}");
        if let Err(error) = outcome {
            return world.excuse(&error, None);
        }
        world.topics.borrow_mut().acknowledge(name, &broker.catalog());
        match intent {
            Intent::Create(_) => {}
            Intent::Grow(_) => world.count(Event::PartitionsAdded),
            Intent::Delete => world.count(Event::TopicDeleted),
        }
    }
}

async fn carry_out(broker: &Broker, name: &str, intent: Intent) -> Result<(), BrokerError> {
    match intent {
        Intent::Create(count) => {
            let new = NewTopic {
                name: name.to_owned(),
                partition_count: count.into(),
                replication_factor: 1,
                config: BTreeMap::new(),
            };
            broker.create_topic(new).await.map(drop)
        }
        Intent::Grow(count) => {
            let change = TopicChange { partition_count: Some(count.into()), ..Default::default() };
            broker.alter_topic(name, change).await.map(drop)
        }
        Intent::Delete => broker.delete_topic(name).await,
    }
}
