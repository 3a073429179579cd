//! A hosted server may report a replica's address that is a stranger's on the client's network.

use std::collections::BTreeSet;

use dlock::Credentials;
use dlock::extend::{Address, Backend, Connection, CredentialsProvider, Endpoint, Events, Runtime};
use futures::future::BoxFuture;

use super::*;
use crate::backend::SimulatedBackend;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Password {
    None,
    Fixed,
    Provided,
    /// As by the provider in a fred `Config`.
    ProvidedByBackend,
}

struct Recorder {
    backend: SimulatedBackend,
    password: Password,
    dialed: Arc<Mutex<BTreeSet<Address>>>,
}

async fn provide() -> Result<Credentials, dlock::ProviderError> {
    Ok(Credentials::password("secret"))
}

impl Backend for Recorder {
    fn connect(
        &self,
        endpoint: &Endpoint,
        runtime: Arc<dyn Runtime>,
        events: Events,
    ) -> BoxFuture<'static, dlock::Result<Box<dyn Connection>>> {
        self.dialed.lock().insert(endpoint.address.clone());
        self.backend.connect(endpoint, runtime, events)
    }

    fn credentials(&self) -> Option<CredentialsProvider> {
        (self.password == Password::ProvidedByBackend).then(|| CredentialsProvider::new(provide))
    }
}

fn addresses_dialed_after_a_replica_leaves(password: Password) -> usize {
    let (scene, [primary, replica]) = Scene::new(Topology::Plain, 1);
    let (executor, thread, dialed) =
        (scene.executor.clone(), scene.foreground_of(A), Arc::default());
    let backend = SimulatedBackend { executor: executor.clone(), thread };
    let builder = clients::builder(&SimulatedRuntime { executor, thread, clock_rate: 1.0 })
        .custom_backend(Recorder { backend, password, dialed: Arc::clone(&dialed) });
    let builder = match password {
        Password::None | Password::ProvidedByBackend => builder,
        Password::Fixed => builder.password("secret"),
        Password::Provided => builder.credentials(provide),
    };
    let _locks = builder.connect_lazy().expect("the settings are valid");
    scene.wait(5);
    scene.unlink(primary, replica);
    scene.wait(30);
    dialed.lock().len()
}

#[test]
fn a_replica_on_another_host_is_asked_only_by_a_client_with_no_password() {
    assert_eq!(addresses_dialed_after_a_replica_leaves(Password::None), 2);
    for password in [Password::Fixed, Password::Provided, Password::ProvidedByBackend] {
        assert_eq!(addresses_dialed_after_a_replica_leaves(password), 1, "{password:?}");
    }
}
