//! Starting a broker: opening the directory, recovering each shard, and loading the catalog.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::{mpsc, oneshot, watch};

use super::catalog::CATALOG_LOG;
use super::error::Result;
use super::handle::{Answer, Shared, answer_channel};
use super::shard::{Message, Shard};
use super::{Broker, Catalog, RequestMemory, Settings};
use crate::runtime::Disk;
use crate::storage::{self, Log, ShardFiles};

/// The work of one core. Send it there, and call [`Self::run`].
pub struct ShardMain {
    index: usize,
    shared: Arc<Shared>,
    mailbox: mpsc::UnboundedReceiver<Message>,
    /// The first shard opens the directory, and hands each shard its files.
    opener: Option<Opener>,
    files: Answer<ShardFiles>,
    recovered: oneshot::Sender<Result<()>>,
}

type Opener = (Arc<dyn Disk>, Vec<oneshot::Sender<ShardFiles>>);

impl Broker {
    /// Returns the work for each core, and a future that gives the handle once those are running
    /// and have recovered. If it fails, they end.
    pub fn start(
        settings: Settings,
        disk: Arc<dyn Disk>,
    ) -> (Vec<ShardMain>, impl Future<Output = Result<Self>> + Send + use<>) {
        let shards = 0..settings.shard_count;
        let shared = Arc::new(Shared {
            memory: shards.clone().map(|_| RequestMemory::new(settings.shard_bytes)).collect(),
            settings,
            catalog: Arc::new(Catalog::default()).into(),
            catalog_changed: watch::Sender::new(()),
            producers: Default::default(),
        });

        let (mut mains, mut mailboxes) = (Vec::new(), Vec::new());
        let (mut file_senders, mut recoveries) = (Vec::new(), Vec::new());
        for index in shards {
            let (sender, mailbox) = mpsc::unbounded_channel();
            let (file_sender, files) = answer_channel();
            let (recovered, recovery) = answer_channel();
            mains.push(ShardMain {
                index,
                shared: shared.clone(),
                mailbox,
                opener: None,
                files,
                recovered,
            });
            mailboxes.push(sender);
            file_senders.push(file_sender);
            recoveries.push(recovery);
        }
        if let Some(first) = mains.first_mut() {
            first.opener = Some((disk, file_senders));
        }

        let broker = Self { shared, mailboxes: mailboxes.into() };
        (mains, async move {
            join_all(recoveries).await.into_iter().try_for_each(Result::flatten)?;
            broker
                .ask(broker.shard_of(CATALOG_LOG), async |shard| load_catalog(&shard).await)
                .await??;
            broker.ask_all(async |shard| shard.begin()).await?;
            Ok(broker)
        })
    }
}

async fn load_catalog(shard: &Shard) -> Result<()> {
    let mut catalog = Catalog::default();
    shard
        .replay(CATALOG_LOG, |record| catalog.apply(record.key.unwrap_or_default(), record.value))
        .await?;
    catalog.schemas.parse_all();
    shard.shared.publish(catalog);
    Ok(())
}

impl ShardMain {
    /// Runs the shard until the broker is shut down or its last handle is dropped.
    pub async fn run(self) {
        let Self { index, shared, mailbox, opener, files, recovered } = self;
        let recover = async {
            if let Some((disk, senders)) = opener {
                let opened = storage::open(disk, senders.len() as u16).await?;
                senders
                    .into_iter()
                    .zip(opened)
                    .for_each(|(sender, files)| drop(sender.send(files)));
            }
            Ok(Log::open(files.await?, shared.settings.storage).await?)
        };
        match recover.await {
            Err(error) => drop(recovered.send(Err(error))),
            Ok(log) => {
                let _ = recovered.send(Ok(()));
                Shard::new(index, shared, log).serve(mailbox).await;
            }
        }
    }
}
