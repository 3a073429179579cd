//! What all the processes of one demo have in common.

use std::time::Duration;

use anyhow::Context;
use dlock::{Backend, Client, Runtime};
use serde::{Deserialize, Serialize};

use crate::shop::Shop;

/// The default of 30 s would make for a slow demo.
pub const LEASE: Duration = Duration::from_secs(1);

#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub url: String,
    /// Starts every key. It is a hash tag, so that in a Cluster the lock and the stock are together.
    pub prefix: String,
    pub backend: String,
    pub runtime: String,
}

impl Setup {
    pub async fn connect(&self) -> anyhow::Result<(Client, Shop)> {
        let backend = Backend::ALL.iter().find(|it| it.name() == self.backend);
        let backend = *backend.with_context(|| not_built_in(&self.backend))?;
        let builder = dlock::builder(self.url.as_str()).backend(backend).runtime(self.runtime()?);
        let locks = builder.prefix(&self.prefix).lease(LEASE).connect().await?;
        let shop = Shop::open(&self.url, &self.prefix, &locks).await?;
        Ok((locks, shop))
    }

    /// Runs `work` on the chosen runtime.
    pub fn block_on<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        match self.runtime()? {
            #[cfg(feature = "async-std")]
            Runtime::AsyncStd => async_std::task::block_on(work),
            _ => tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work),
        }
    }

    fn runtime(&self) -> anyhow::Result<Runtime> {
        let runtime = Runtime::ALL.iter().find(|it| it.name() == self.runtime);
        runtime.copied().with_context(|| not_built_in(&self.runtime))
    }
}

fn not_built_in(name: &str) -> String {
    format!("{name} is not among the features of this build")
}
