//! dlock's connections on the redis-rs client.
//!
//! It uses plain multiplexed connections only. redis-rs's Cluster client re-sends scripts, and its
//! connection manager waits for reconnects with no limit.

// With no runtime, the facade gives the one error that says so.
#![cfg(any(feature = "tokio", feature = "smol"))]

mod connection;
mod tls;

use std::sync::Arc;

use dlock_core::backend::{Backend, Connection, Event, Events};
use dlock_core::target::{Address, Certificates, Credentials, Discovery, Endpoint, Target};
use dlock_core::{Error, Result, Runtime};
use futures::FutureExt;
use futures::future::BoxFuture;
use redis::aio::MultiplexedConnection;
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
}

impl RedisRs {
    /// A backend that uses these certificates where an endpoint asks for TLS.
    pub fn with_certificates(certificates: &Certificates) -> Result<Self> {
        Ok(Self { template: Some(tls::template(certificates)?) })
    }

    /// A backend with the application's own TCP and TLS settings, and the server that they name.
    pub fn from_config(config: ConnectionInfo) -> Result<(Self, Target)> {
        let (address, tls) = match config.addr() {
            ConnectionAddr::Tcp(host, port) => (Address::Tcp(host.clone(), *port), false),
            ConnectionAddr::TcpTls { host, port, .. } => (Address::Tcp(host.clone(), *port), true),
            ConnectionAddr::Unix(path) => (Address::Unix(path.clone()), false),
            other => return Err(Error::BadInput(format!("{other} is an unknown kind of address"))),
        };
        let login = config.redis_settings();
        let credentials = Credentials {
            username: login.username().map(Into::into),
            password: login.password().map(Into::into),
        };
        let database = (login.db().try_into())
            .map_err(|_| Error::BadInput(format!("there is no database {}", login.db())))?;
        let endpoint = Endpoint { address, credentials, database, tls };
        let target = Target { endpoint, more_seeds: Vec::new(), discovery: Discovery::Direct };
        Ok((Self { template: Some(config) }, target))
    }

    fn info_for(&self, endpoint: &Endpoint) -> Result<ConnectionInfo> {
        let address = match endpoint.address.clone() {
            Address::Unix(path) => ConnectionAddr::Unix(path),
            Address::Tcp(host, port) if endpoint.tls => {
                tls::address(host, port, self.template.as_ref())?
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
        let info = address.into_connection_info().map_err(to_error)?;
        Ok(info.set_redis_settings(login).set_tcp_settings(tcp.set_nodelay(true)))
    }
}

impl Backend for RedisRs {
    fn connect(
        &self,
        endpoint: &Endpoint,
        runtime: Arc<dyn Runtime>,
        events: Events,
    ) -> BoxFuture<'static, Result<Box<dyn Connection>>> {
        let info = self.info_for(endpoint);
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_push_sender(move |push: PushInfo| {
                report(&events, &push);
                Ok::<_, std::convert::Infallible>(())
            });
        async move {
            let connection = open(info?, config, &*runtime).await.map_err(to_error)?;
            Ok(Box::new(Multiplexed(connection)) as _)
        }
        .boxed()
    }
}

#[cfg_attr(not(feature = "smol"), expect(unused_variables))]
async fn open(
    info: ConnectionInfo,
    config: AsyncConnectionConfig,
    runtime: &dyn Runtime,
) -> RedisResult<MultiplexedConnection> {
    // Outside tokio, redis-rs would run the connection on smol's one global thread. That costs two
    // thread switches a request, and a smol application can block it under the watchdog.
    #[cfg(feature = "smol")]
    if let (ConnectionAddr::Tcp(host, port), false) = (info.addr(), is_inside_tokio()) {
        use tokio_util::compat::FuturesAsyncReadCompatExt;
        let stream = async_net::TcpStream::connect((host.as_str(), *port)).await?;
        stream.set_nodelay(true)?;
        let (connection, task) =
            MultiplexedConnection::new_with_config(info.redis_settings(), stream.compat(), config)
                .await?;
        runtime.spawn(task.boxed());
        return Ok(connection);
    }
    redis::Client::open(info)?.get_multiplexed_async_connection_with_config(&config).await
}

#[cfg(feature = "smol")]
fn is_inside_tokio() -> bool {
    #[cfg(feature = "tokio")]
    return tokio::runtime::Handle::try_current().is_ok();
    #[cfg(not(feature = "tokio"))]
    false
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
        (ErrorKind::AuthenticationFailed, _) => Error::Refused(text),
        (ErrorKind::InvalidClientConfig, _) => Error::BadInput(text),
        (_, Some(code)) => {
            Error::from_server(&format!("{code} {}", error.detail().unwrap_or_default()))
        }
        _ => Error::from_connection(text),
    }
}
