//! Asks for a prompt's blocks, and pulls them into its own pool, all within one deadline.

use std::time::Instant;

use anyhow::Result;
use rivelet::{BlockPool, Endpoint, Piece, Span, Target};

use crate::model::BlockStoreClient;

pub(crate) struct Reader {
    endpoint: Endpoint,
    store: BlockStoreClient,
    pool: BlockPool,
}

impl Reader {
    pub(crate) async fn connect(
        endpoint: &Endpoint,
        server: impl Into<Target>,
        pool: &BlockPool,
    ) -> Result<Self> {
        let transport = rivelet_tarpc::connect(endpoint, server).await?;
        Ok(Self {
            endpoint: endpoint.clone(),
            store: BlockStoreClient::new(Default::default(), transport).spawn(),
            pool: pool.clone(),
        })
    }

    /// However it ends, also if it is dropped, both sides' blocks return to their pools.
    pub(crate) async fn read(&self, prompt: u64, deadline: Instant) -> Result<Vec<Piece>> {
        let mut call = tarpc::context::current();
        call.deadline = deadline;
        let token = (self.store.fetch(call, prompt).await?).map_err(anyhow::Error::msg)?;

        let count = (token.size() as usize).div_ceil(self.pool.block_size());
        let blocks = tokio::time::timeout_at(deadline.into(), self.pool.take(count)).await??;
        let pull = self
            .endpoint
            .pull_into(&token, blocks, [Span::whole(&token)]);
        let blocks = pull.deadline(deadline).await?;

        // If this fails, the lease still ends at the deadline.
        let _ = self.endpoint.release(&token).deadline(deadline).await;
        Ok(blocks)
    }
}
