//! A client that creates, grows, configures, deletes and re-creates the topic of one name.

use streamflow::broker::{Broker, BrokerError, NewTopic, TopicChange};

use crate::model::{Intent, Policy};
use crate::world::{Event, World, new_rng, pause};

/// The first is never deleted or given a policy, so that some records grow old.
pub const TOPIC_NAMES: [&str; 3] = ["a", "b", "c"];

/// Makes sure that the topic exists, and otherwise changes it up to `changes_max` times.
pub async fn administer(world: &World, broker: &Broker, name: &str, changes_max: u32) {
    let mut rng = new_rng();
    let mut changes = 0..rng.u32(..=changes_max);
    loop {
        let partition_count = world.topics.borrow().partition_count(name);
        let policy = if name == TOPIC_NAMES[0] { Policy::default() } else { Policy::any(&mut rng) };
        let is_new = world.topics.borrow().policy(name) != Some(policy);
        let intent = match partition_count {
            None => Intent::Create(rng.u32(1..=3), policy),
            Some(_) if changes.next().is_none() => return,
            Some(_) if is_new && rng.bool() => Intent::Configure(policy),
            Some(count) if rng.bool() => Intent::Grow(count + rng.u32(1..=2)),
            Some(_) => Intent::Delete,
        };
        if partition_count.is_some() {
            pause(&mut rng).await;
        }
        if !change(world, broker, name, intent).await {
            return;
        }
    }
}

/// Returns whether the change was acknowledged.
pub async fn change(world: &World, broker: &Broker, name: &str, intent: Intent) -> bool {
    world.topics.borrow_mut().intend(name, intent);
    let outcome = carry_out(broker, name, intent).await;
    tracing::debug!("{intent:?} of topic {name}: {outcome:?}");
    if world.accept(outcome, None).is_none() {
        return false;
    }
    world.topics.borrow_mut().acknowledge(name, &broker.catalog());
    match intent {
        Intent::Create(..) => {}
        Intent::Configure(_) => world.count(Event::TopicConfigured),
        Intent::Grow(_) => world.count(Event::PartitionsAdded),
        Intent::Delete => world.count(Event::TopicDeleted),
    }
    true
}

async fn carry_out(broker: &Broker, name: &str, intent: Intent) -> Result<(), BrokerError> {
    match intent {
        Intent::Create(count, policy) => {
            let new = NewTopic {
                name: name.to_owned(),
                partition_count: count.into(),
                replication_factor: 1,
                config: policy.config(),
            };
            broker.create_topic(new).await.map(drop)
        }
        Intent::Configure(policy) => {
            let config = policy.config().into_iter().map(|(name, value)| (name, Some(value)));
            let change = TopicChange { config: config.collect(), ..Default::default() };
            broker.alter_topic(name, change).await.map(drop)
        }
        Intent::Grow(count) => {
            let change = TopicChange { partition_count: Some(count.into()), ..Default::default() };
            broker.alter_topic(name, change).await.map(drop)
        }
        Intent::Delete => broker.delete_topic(name).await,
    }
}
