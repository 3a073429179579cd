//! Which backend and which runtime.

use std::sync::Arc;

use dlock_core::target::Certificates;
use dlock_core::{Error, Result};

/// The Redis client that carries dlock's requests. The default is the first that is built in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// The `redis` crate.
    #[cfg(feature = "redis-rs")]
    RedisRs,
    /// The `fred` crate. It needs tokio inside, and under async-std gets one thread of it.
    #[cfg(feature = "fred")]
    Fred,
}

/// The async runtime on which acquires and releases run. The default is tokio inside tokio, and
/// otherwise async-std if that is built in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Runtime {
    /// The caller's tokio runtime, which must have I/O and timers enabled. Outside one, dlock
    /// starts its own on one thread.
    #[cfg(feature = "tokio")]
    Tokio,
    /// async-std's global executor. This serves smol applications too.
    #[cfg(feature = "async-std")]
    AsyncStd,
}

impl Backend {
    /// Those that are built in, the preferred first.
    pub const ALL: &[Self] = &[
        #[cfg(feature = "redis-rs")]
        Self::RedisRs,
        #[cfg(feature = "fred")]
        Self::Fred,
    ];

    /// The name of its feature.
    pub fn name(self) -> &'static str {
        match self {
            #[cfg(feature = "redis-rs")]
            Self::RedisRs => "redis-rs",
            #[cfg(feature = "fred")]
            Self::Fred => "fred",
        }
    }

    pub(super) fn preferred() -> Result<Self> {
        Self::ALL.first().copied().ok_or_else(|| {
            Error::BadInput("a Redis server needs dlock's `redis-rs` or `fred` feature".into())
        })
    }

    #[cfg_attr(not(any(feature = "redis-rs", feature = "fred")), expect(unused_variables))]
    pub(super) fn build(
        self,
        certificates: Option<&Certificates>,
    ) -> Result<Arc<dyn dlock_core::backend::Backend>> {
        match self {
            #[cfg(feature = "redis-rs")]
            Self::RedisRs => {
                let backend = certificates.map(dlock_redis_rs::RedisRs::with_certificates);
                Ok(Arc::new(backend.transpose()?.unwrap_or_default()))
            }
            #[cfg(feature = "fred")]
            Self::Fred => {
                let backend = certificates.map(dlock_fred::Fred::with_certificates);
                Ok(Arc::new(backend.transpose()?.unwrap_or_default()))
            }
        }
    }
}

impl Runtime {
    /// Those that are built in, the preferred first.
    pub const ALL: &[Self] = &[
        #[cfg(feature = "tokio")]
        Self::Tokio,
        #[cfg(feature = "async-std")]
        Self::AsyncStd,
    ];

    /// The name of its feature.
    pub fn name(self) -> &'static str {
        match self {
            #[cfg(feature = "tokio")]
            Self::Tokio => "tokio",
            #[cfg(feature = "async-std")]
            Self::AsyncStd => "async-std",
        }
    }

    pub(super) fn of_caller() -> Self {
        #[cfg(feature = "tokio")]
        if dlock_tokio::Tokio::current().is_some() {
            return Self::Tokio;
        }
        Self::ALL[Self::ALL.len() - 1]
    }

    /// With `own_thread`, it does not depend on the caller's thread ever running tasks.
    pub(super) fn build(self, own_thread: bool) -> Result<Arc<dyn dlock_core::Runtime>> {
        let started: std::io::Result<Arc<dyn dlock_core::Runtime>> = match self {
            #[cfg(feature = "tokio")]
            Self::Tokio => {
                let current = dlock_tokio::Tokio::current().filter(|_| !own_thread);
                current
                    .map_or_else(dlock_tokio::Tokio::on_new_thread, Ok)
                    .map(|it| Arc::new(it) as _)
            }
            #[cfg(feature = "async-std")]
            Self::AsyncStd if own_thread => {
                dlock_core::Runtime::dedicated(&dlock_async_std::AsyncStd)
            }
            #[cfg(feature = "async-std")]
            Self::AsyncStd => Ok(Arc::new(dlock_async_std::AsyncStd)),
        };
        started
            .map_err(|error| Error::Unreachable(format!("cannot start a thread: {error}").into()))
    }
}

/// One that is built in, or the user's own.
pub(super) enum Choice<BuiltIn, Custom: ?Sized> {
    BuiltIn(BuiltIn),
    Custom(Arc<Custom>),
}

impl<BuiltIn: Copy, Custom: ?Sized> Clone for Choice<BuiltIn, Custom> {
    fn clone(&self) -> Self {
        match self {
            Self::BuiltIn(kind) => Self::BuiltIn(*kind),
            Self::Custom(custom) => Self::Custom(custom.clone()),
        }
    }
}

impl<BuiltIn: std::fmt::Debug, Custom: ?Sized> std::fmt::Debug for Choice<BuiltIn, Custom> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::BuiltIn(kind) => kind.fmt(f),
            Self::Custom(_) => f.pad("Custom"),
        }
    }
}

macro_rules! named {
    ($choice:ident) => {
        impl std::fmt::Display for $choice {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $choice {
            type Err = Error;

            fn from_str(name: &str) -> Result<Self> {
                Self::ALL.iter().copied().find(|it| it.name() == name).ok_or_else(|| {
                    let known: Vec<_> = Self::ALL.iter().map(|it| it.name()).collect();
                    Error::BadInput(format!("{name:?} is not one of {}", known.join(", ")).into())
                })
            }
        }
    };
}

named!(Backend);
named!(Runtime);
