//! The application's own connection, the same for every Rust contender.

use std::net::SocketAddr;

use anyhow::Result;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncCommands, AsyncConnectionConfig, ConnectionInfo, IntoConnectionInfo};

#[derive(Clone)]
pub struct Store(MultiplexedConnection);

impl Store {
    pub async fn connect(address: SocketAddr) -> Result<Self> {
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let client = client(address)?;
        Ok(Self(client.get_multiplexed_async_connection_with_config(&config).await?))
    }

    pub async fn sell_one(&mut self, key: &str) -> Result<()> {
        let left: i64 = self.0.get(key).await?;
        Ok(self.0.set(key, left - 1).await?)
    }

    pub async fn ping(&mut self) -> Result<()> {
        Ok(self.0.ping().await?)
    }
}

/// redis-rs leaves `TCP_NODELAY` off, where dlock and the Java and Go clients turn it on.
pub fn no_delay() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

pub fn connection_info(address: SocketAddr) -> Result<ConnectionInfo> {
    Ok(format!("redis://{address}").into_connection_info()?.set_tcp_settings(no_delay()))
}

pub fn client(address: SocketAddr) -> Result<redis::Client> {
    Ok(redis::Client::open(connection_info(address)?)?)
}
