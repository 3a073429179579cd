//! Lets the tasks that want the same answer from a server share one request.

use std::hash::Hash;
use std::sync::Arc;

use foldhash::HashMap;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared};
use parking_lot::Mutex;

type InFlight<K, V> = Arc<Mutex<HashMap<K, WeakShared<BoxFuture<'static, V>>>>>;

pub(crate) struct Flights<K, V>(InFlight<K, V>);

impl<K, V> Default for Flights<K, V> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Clone + Eq + Hash + Send + 'static, V: Clone + Send + Sync + 'static> Flights<K, V> {
    /// The request that is under way for `key`, or else `request`. It ends with its last caller.
    pub(crate) fn join(
        &self,
        key: K,
        request: impl Future<Output = V> + Send + 'static,
    ) -> Shared<BoxFuture<'static, V>> {
        let mut in_flight = self.0.lock();
        if let Some(earlier) = in_flight.get(&key).and_then(WeakShared::upgrade) {
            return earlier;
        }
        let listed = Listed(self.0.clone(), key.clone());
        let shared = request.inspect(|_| drop(listed)).boxed().shared();
        in_flight.extend(shared.downgrade().map(|weak| (key, weak)));
        shared
    }
}

struct Listed<K: Eq + Hash, V>(InFlight<K, V>, K);

impl<K: Eq + Hash, V> Drop for Listed<K, V> {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}
