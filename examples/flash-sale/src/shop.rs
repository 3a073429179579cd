//! The application's own data: one number in Redis.

use anyhow::bail;
use dlock::Client;
use dlock_core::target::{Address, Endpoint, Target};
use redis::aio::MultiplexedConnection;
use redis::{AsyncCommands, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo};

const RESPONSE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

pub struct Shop {
    pub stock_key: String,
    /// Runs after each read of the stock, where a buyer is at its most vulnerable.
    pub after_read: fn(),
    connection: MultiplexedConnection,
}

impl Shop {
    /// Connects to the primary that has the keys under `prefix`. dlock has found the primaries
    /// already, which spares the demo a client for Cluster and another for Sentinel.
    pub async fn open(url: &str, prefix: &str, locks: &Client) -> anyhow::Result<Self> {
        let endpoint = Target::parse(url)?.endpoint;
        for server in locks.servers().await {
            let connection = connect(&endpoint, &server.address).await?;
            let stock_key = format!("{prefix}stock");
            let mut shop = Self { stock_key, after_read: || (), connection };
            match shop.connection.exists::<_, bool>(&shop.stock_key).await {
                Err(error) if error.code() == Some("MOVED") => {}
                outcome => return Ok(outcome.map(|_| shop)?),
            }
        }
        bail!("no server takes keys under {prefix}")
    }

    pub async fn stock(&self) -> anyhow::Result<u32> {
        let stock = self.connection.clone().get(&self.stock_key).await?;
        (self.after_read)();
        Ok(stock)
    }

    pub async fn set_stock(&self, stock: u32) -> anyhow::Result<()> {
        Ok(self.connection.clone().set(&self.stock_key, stock).await?)
    }
}

/// Shuts the client down, and removes every key of the demo's, dlock's too.
pub async fn clear(url: &str, prefix: &str, locks: &Client) -> anyhow::Result<()> {
    let (endpoint, servers) = (Target::parse(url)?.endpoint, locks.servers().await);
    // Or its next heartbeat would write again.
    locks.shutdown().await;
    // Each node of a Cluster has a record of its term, whose name ends with the prefix.
    let pattern = format!("*{prefix}*");
    for server in servers {
        let (mut connection, mut cursor) = (connect(&endpoint, &server.address).await?, 0);
        loop {
            let mut scan = redis::cmd("SCAN");
            scan.arg((cursor, "MATCH", &pattern, "COUNT", 1000));
            let (next, keys): (u64, Vec<Vec<u8>>) = scan.query_async(&mut connection).await?;
            for key in keys {
                connection.del::<_, ()>(key).await?;
            }
            if next == 0 {
                break;
            }
            cursor = next;
        }
    }
    Ok(())
}

/// Logs in as `endpoint` says, at `address`.
async fn connect(endpoint: &Endpoint, address: &str) -> anyhow::Result<MultiplexedConnection> {
    let server = match &endpoint.address {
        Address::Unix(path) => ConnectionAddr::Unix(path.clone()).into_connection_info()?,
        Address::Tcp(..) if endpoint.tls => format!("rediss://{address}").into_connection_info()?,
        Address::Tcp(..) => format!("redis://{address}").into_connection_info()?,
    };
    let login = RedisConnectionInfo::default().set_db(endpoint.database.into());
    let login = endpoint.credentials.username.iter().fold(login, |it, name| it.set_username(name));
    let login = endpoint.credentials.password.iter().fold(login, |it, word| it.set_password(word));
    let tcp = server.tcp_settings().clone().set_nodelay(true);
    let client = redis::Client::open(server.set_redis_settings(login).set_tcp_settings(tcp))?;
    let config = redis::AsyncConnectionConfig::new()
        .set_connection_timeout(Some(RESPONSE_TIMEOUT))
        .set_response_timeout(Some(RESPONSE_TIMEOUT));
    Ok(client.get_multiplexed_async_connection_with_config(&config).await?)
}
