//! Lists of tests, and the topologies that each applies to.

use std::sync::Arc;

use anyhow::Result;
use dlock_testkit::Topology::{self, Cluster, Quorum, Replicated, Sentinel, Single};
use futures::FutureExt;
use futures::future::LocalBoxFuture;

use super::cell::Cell;
use super::context::Context;
use super::primitive::Primitive;

pub const ALL: &[Topology] = &Topology::ALL;
/// Those whose servers keep a queue of waiters, and so offer every primitive.
pub const QUEUED: &[Topology] = &[Single, Replicated, Sentinel, Cluster];
pub const SINGLE: &[Topology] = &[Single];
pub const QUORUM: &[Topology] = &[Quorum];

/// Lists a module's tests, as `TOPOLOGIES => [test, ..]`. After the topologies may come the name of
/// another of [`Test`]'s constructors, as in `ALL, each_primitive => [..]`.
macro_rules! tests {
    ($($topologies:expr $(, $make:ident)? => $bodies:tt),* $(,)?) => {
        [$(tests!(@group $topologies, $bodies $(, $make)?)),*].concat()
    };
    (@group $topologies:expr, $bodies:tt) => { tests!(@group $topologies, $bodies, plain) };
    (@group $topologies:expr, [$($body:ident),* $(,)?], $make:ident) => {
        [$(Test::$make(concat!(module_path!(), "::", stringify!($body)), $topologies, $body)),*]
            .concat()
    };
}

type Body = dyn Fn(Context) -> LocalBoxFuture<'static, Result<()>> + Send + Sync;

#[derive(Clone)]
pub struct Test {
    pub name: String,
    pub topologies: Vec<Topology>,
    pub body: Arc<Body>,
    pub needs_own_process: bool,
    pub runs_in: fn(Cell) -> bool,
    pub is_ignored: bool,
}

impl Test {
    pub fn plain<F: Future<Output = Result<()>> + 'static>(
        path: &str,
        topologies: &[Topology],
        body: impl Fn(Context) -> F + Send + Sync + 'static,
    ) -> Vec<Self> {
        vec![Self {
            name: path.split_once("::").map_or(path, |(_crate, name)| name).into(),
            topologies: topologies.into(),
            body: Arc::new(move |cx| body(cx).boxed_local()),
            needs_own_process: false,
            runs_in: |_| true,
            is_ignored: false,
        }]
    }

    /// For a test that changes or inspects what belongs to the whole process.
    pub fn own_process<F: Future<Output = Result<()>> + 'static>(
        path: &str,
        topologies: &[Topology],
        body: fn(Context) -> F,
    ) -> Vec<Self> {
        let tests = Self::plain(path, topologies, body).into_iter();
        tests.map(|test| Self { needs_own_process: true, ..test }).collect()
    }

    /// For a test that waits out pauses, which are the same in every cell. It runs in one.
    pub fn slow<F: Future<Output = Result<()>> + 'static>(
        path: &str,
        topologies: &[Topology],
        body: fn(Context) -> F,
    ) -> Vec<Self> {
        let runs_in = Cell::is_first;
        Self::plain(path, topologies, body).into_iter().map(|it| Self { runs_in, ..it }).collect()
    }

    /// One test per primitive, on those of the topologies that offer it.
    pub fn each_primitive<F: Future<Output = Result<()>> + 'static>(
        path: &str,
        topologies: &[Topology],
        body: fn(Context, Primitive) -> F,
    ) -> Vec<Self> {
        let for_one = |primitive: Primitive| {
            let mut topologies = topologies.to_vec();
            topologies.retain(|topology| *topology != Quorum || primitive.is_offered_by_quorum());
            let path = format!("{path}::{}", primitive.name());
            Self::plain(&path, &topologies, move |cx| body(cx, primitive))
        };
        Primitive::ALL.into_iter().flat_map(for_one).collect()
    }
}
