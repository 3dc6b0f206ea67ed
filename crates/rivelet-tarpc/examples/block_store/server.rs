//! A cache of the latest prompts. It evicts by dropping: a block that is still lent returns later.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use futures_util::StreamExt;
use rivelet::{BlockPool, Connection, Error, Frozen, LeaseToken, Listener, Piece};
use tarpc::server::{BaseChannel, Channel};

use crate::model::{BlockStore, OWN_BLOCKS, PREFIX, PREFIX_BLOCKS, compute};

struct Cache {
    pool: BlockPool,
    prefix: Vec<Frozen>,
    slots: [Mutex<(u64, Vec<Frozen>)>; 4],
}

async fn computed(pool: &BlockPool, prompt: u64, count: usize) -> Result<Vec<Frozen>, Error> {
    let mut blocks = pool.take(count).await?;
    compute(prompt, &mut blocks)?;
    Ok(blocks.into_iter().map(Piece::freeze).collect())
}

#[derive(Clone)]
struct Store(Arc<Cache>, Connection);

impl BlockStore for Store {
    async fn fetch(self, call: tarpc::context::Context, prompt: u64) -> Result<LeaseToken, String> {
        let Self(cache, reader) = self;
        let slot = &cache.slots[prompt as usize % cache.slots.len()];
        let cached = Some(slot.lock().unwrap().clone()).filter(|it| it.0 == prompt);
        let (_, mut own) = cached.unwrap_or_default();
        if own.is_empty() {
            let fresh = computed(&cache.pool, prompt, OWN_BLOCKS).await;
            own = fresh.map_err(|error| error.to_string())?;
            *slot.lock().unwrap() = (prompt, own.clone());
        }
        let lent = reader.lend([cache.prefix.clone(), own].concat());
        let lease = lent.map_err(|error| error.to_string())?;
        Ok(lease.detach(call.deadline - Instant::now()))
    }
}

pub(crate) async fn serve(listener: Listener, pool: BlockPool) -> Result<(), Error> {
    let cache = Arc::new(Cache {
        prefix: computed(&pool, PREFIX, PREFIX_BLOCKS).await?,
        slots: Default::default(),
        pool,
    });
    while let Some(reader) = listener.accept().await? {
        let channel = BaseChannel::with_defaults(rivelet_tarpc::Transport::from(reader.clone()));
        let calls = channel.execute(Store(cache.clone(), reader).serve());
        tokio::spawn(calls.for_each_concurrent(None, |call| call));
    }
    Ok(())
}
