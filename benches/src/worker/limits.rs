//! Stand-ins for a lock, which show how fast any lock could be.

use anyhow::Result;

use super::Locks;
use super::store::Store;
use crate::executor::Executor;
use crate::protocol::{Connect, Target};

#[derive(Clone)]
pub struct RoundTrip(Store);

impl Locks for RoundTrip {
    type Guard = ();

    async fn connect(request: &Connect, _: Executor) -> Result<Self> {
        Ok(Self(Store::connect(request.endpoints.store).await?))
    }

    async fn acquire(&self, _: &Target, _: bool) -> Result<()> {
        self.0.clone().ping().await
    }

    async fn release(&self, (): ()) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone)]
pub struct NoLock;

impl Locks for NoLock {
    type Guard = ();

    async fn connect(_: &Connect, _: Executor) -> Result<Self> {
        Ok(Self)
    }

    async fn acquire(&self, _: &Target, _: bool) -> Result<()> {
        Ok(())
    }

    async fn release(&self, (): ()) -> Result<()> {
        Ok(())
    }
}
