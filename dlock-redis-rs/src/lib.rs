//! dlock's connections on the redis-rs client.
//!
//! It uses plain multiplexed connections only. redis-rs's Cluster client re-sends scripts, and its
//! connection manager waits for reconnects with no limit.

// With no runtime, the facade gives the one error that says so.
#![cfg(any(feature = "tokio", feature = "smol"))]

mod connection;
mod socket;
mod tls;

use std::sync::Arc;

use dlock_core::backend::{Backend, Connection, Event, Events};
use dlock_core::error::{Cause, Reason};
use dlock_core::target::{Address, Certificates, Credentials, Discovery, Endpoint, Target};
use dlock_core::{Error, Result, Runtime};
use futures::FutureExt;
use futures::future::BoxFuture;
use redis::{
    AsyncConnectionConfig, ConnectionAddr, ConnectionInfo, ErrorKind, IntoConnectionInfo,
    ProtocolVersion, PushInfo, PushKind, RedisConnectionInfo, RedisError, RedisResult,
};

use crate::connection::Multiplexed;

/// The redis-rs backend.
#[derive(Clone, Debug, Default)]
pub struct RedisRs {
    /// Where TCP and TLS settings come from.
    template: Option<ConnectionInfo>,
    /// Set where dlock was given certificates, and so sees to TLS itself.
    #[cfg(feature = "tls")]
    own_tls: Option<Arc<rustls::ClientConfig>>,
}

impl RedisRs {
    /// A backend that uses these certificates where an endpoint asks for TLS.
    #[cfg_attr(not(feature = "tls"), expect(unused_variables))]
    pub fn with_certificates(certificates: &Certificates) -> Result<Self> {
        #[cfg(feature = "tls")]
        return dlock_core::tls::client_config(certificates)
            .map(|config| Self { template: None, own_tls: Some(config.into()) });
        #[cfg(not(feature = "tls"))]
        Err(dlock_core::backend::no_tls())
    }

    /// A backend with the application's own TCP and TLS settings, and the server that they name.
    pub fn from_config(config: ConnectionInfo) -> Result<(Self, Target)> {
        let (address, tls) = match config.addr() {
            ConnectionAddr::Tcp(host, port) => (Address::Tcp(host.clone(), *port), false),
            ConnectionAddr::TcpTls { host, port, .. } => (Address::Tcp(host.clone(), *port), true),
            ConnectionAddr::Unix(path) => (Address::Unix(path.clone()), false),
            other => {
                return Err(Error::BadInput(
                    format!("{other} is an unknown kind of address").into(),
                ));
            }
        };
        let login = config.redis_settings();
        let credentials = Credentials {
            username: login.username().map(Into::into),
            password: login.password().map(Into::into),
        };
        let database = (login.db().try_into())
            .map_err(|_| Error::BadInput(format!("there is no database {}", login.db()).into()))?;
        let endpoint = Endpoint { address, credentials, database, tls };
        let target = Target { endpoint, more_seeds: Vec::new(), discovery: Discovery::Direct };
        Ok((
            Self {
                template: Some(config),
                #[cfg(feature = "tls")]
                own_tls: None,
            },
            target,
        ))
    }

    fn info_for(&self, endpoint: &Endpoint, tls_name: Option<&str>) -> Result<ConnectionInfo> {
        let address = match endpoint.address.clone() {
            Address::Unix(path) => ConnectionAddr::Unix(path),
            Address::Tcp(host, port) if endpoint.tls => {
                tls::address(tls_name.map_or(host, Into::into), port, self.template.as_ref())?
            }
            Address::Tcp(host, port) => ConnectionAddr::Tcp(host, port),
        };
        let mut login = RedisConnectionInfo::default()
            .set_protocol(ProtocolVersion::RESP3)
            .set_db(endpoint.database.into())
            .set_skip_set_lib_name();
        if let Some(username) = &endpoint.credentials.username {
            login = login.set_username(username);
        }
        if let Some(password) = &endpoint.credentials.password {
            login = login.set_password(password);
        }
        let tcp = self.template.as_ref().map(|it| it.tcp_settings().clone()).unwrap_or_default();
        let keepalive = tcp.keepalive().cloned().unwrap_or_else(socket::keepalive);
        let tcp = tcp.set_keepalive(keepalive);
        let info = address.into_connection_info().map_err(to_error)?;
        Ok(info.set_redis_settings(login).set_tcp_settings(tcp.set_nodelay(true)))
    }

    fn dial(
        &self,
        endpoint: &Endpoint,
        tls_name: Option<&str>,
        runtime: Arc<dyn Runtime>,
        events: Events,
    ) -> BoxFuture<'static, Result<Box<dyn Connection>>> {
        let info = self.info_for(endpoint, tls_name);
        let mut config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_push_sender(move |push: PushInfo| {
                report(&events, &push);
                Ok::<_, std::convert::Infallible>(())
            });
        if let (Address::Tcp(host, _), Some(_)) = (&endpoint.address, tls_name) {
            config = config.set_dns_resolver(socket::Redirect(host.clone()));
        }
        let (backend, address) = (self.clone(), endpoint.address.clone());
        async move {
            let connection = backend.open(address, info?, config, &*runtime).await;
            Ok(Box::new(connection.map_err(to_error)?) as _)
        }
        .boxed()
    }

    #[cfg_attr(not(any(feature = "smol", feature = "tls")), expect(unused_variables))]
    async fn open(
        &self,
        address: Address,
        info: ConnectionInfo,
        config: AsyncConnectionConfig,
        runtime: &dyn Runtime,
    ) -> RedisResult<Multiplexed> {
        #[cfg(feature = "tls")]
        if let (Address::Tcp(host, port), ConnectionAddr::TcpTls { host: name, .. }, Some(tls)) =
            (&address, info.addr(), &self.own_tls)
        {
            let stream = socket::connect(host, *port, info.tcp_settings()).await?;
            let stream = tls::secure(stream, name, tls.clone()).await?;
            return open_on(stream, &info, config, runtime).await;
        }
        // Outside tokio, redis-rs would run the connection on smol's one global thread. That costs two
        // thread switches a request, and a smol application can block it under the watchdog.
        #[cfg(feature = "smol")]
        if let (Address::Tcp(host, port), ConnectionAddr::Tcp(..), false) =
            (&address, info.addr(), socket::is_inside_tokio())
        {
            let stream = socket::connect(host, *port, info.tcp_settings()).await?;
            return open_on(stream, &info, config, runtime).await;
        }
        let client = redis::Client::open(info)?;
        let connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        Ok(Multiplexed { connection, _task: None })
    }
}

impl Backend for RedisRs {
    fn connect(
        &self,
        endpoint: &Endpoint,
        runtime: Arc<dyn Runtime>,
        events: Events,
    ) -> BoxFuture<'static, Result<Box<dyn Connection>>> {
        self.dial(endpoint, None, runtime, events)
    }

    fn connect_as(
        &self,
        endpoint: &Endpoint,
        tls_name: &str,
        runtime: Arc<dyn Runtime>,
        events: Events,
    ) -> BoxFuture<'static, Result<Box<dyn Connection>>> {
        self.dial(endpoint, Some(tls_name), runtime, events)
    }
}

#[cfg(any(feature = "smol", feature = "tls"))]
async fn open_on(
    stream: impl socket::Stream + 'static,
    info: &ConnectionInfo,
    config: AsyncConnectionConfig,
    runtime: &dyn Runtime,
) -> RedisResult<Multiplexed> {
    let (connection, task) =
        redis::aio::MultiplexedConnection::new_with_config(info.redis_settings(), stream, config)
            .await?;
    let (task, handle) = task.remote_handle();
    runtime.spawn(task.boxed());
    Ok(Multiplexed { connection, _task: Some(handle) })
}

fn report(events: &Events, push: &PushInfo) {
    match (&push.kind, &push.data[..]) {
        (PushKind::Disconnection, _) => events(Event::Closed),
        (
            PushKind::Message | PushKind::SMessage,
            [redis::Value::BulkString(channel), redis::Value::BulkString(payload)],
        ) => events(Event::Message { channel: &String::from_utf8_lossy(channel), payload }),
        _ => {}
    }
}

fn to_error(error: RedisError) -> Error {
    let text = error.to_string();
    match (error.kind(), error.code()) {
        (ErrorKind::AuthenticationFailed, _) => Error::Refused(Cause::new(Reason::Password, text)),
        (ErrorKind::RESP3NotSupported, _) => Error::Refused(Cause::new(Reason::Protocol, text)),
        (ErrorKind::InvalidClientConfig, _) => Error::BadInput(text.into()),
        (_, Some(code)) => dlock_core::backend::server_error(&format!(
            "{code} {}",
            error.detail().unwrap_or_default()
        )),
        _ => dlock_core::backend::connection_error(error),
    }
}
