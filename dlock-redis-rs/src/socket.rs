//! TCP connections that dlock opens itself, on whichever runtime it is polled.

use std::io;
use std::net::SocketAddr;

use redis::RedisFuture;
use redis::io::AsyncDNSResolver;
#[cfg(any(feature = "smol", feature = "tls"))]
use tokio::io::{AsyncRead, AsyncWrite};

use redis::io::tcp::socket2::TcpKeepalive;

pub(crate) fn keepalive() -> TcpKeepalive {
    TcpKeepalive::new().with_time(dlock_core::backend::TCP_KEEPALIVE)
}

#[cfg(any(feature = "smol", feature = "tls"))]
pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

#[cfg(any(feature = "smol", feature = "tls"))]
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[cfg(any(feature = "smol", feature = "tls"))]
pub(crate) async fn connect(
    host: &str,
    port: u16,
    settings: &redis::io::tcp::TcpSettings,
) -> io::Result<Box<dyn Stream>> {
    use redis::io::tcp::socket2::SockRef;

    let tune = |socket: SockRef<'_>| {
        socket.set_tcp_nodelay(true)?;
        settings.keepalive().map_or(Ok(()), |keepalive| socket.set_tcp_keepalive(keepalive))
    };
    // Any one of a host's addresses may be silent, so all are tried at once.
    let attempts = resolve(host, port).await?.into_iter().map(|address| {
        Box::pin(async move {
            #[cfg(feature = "smol")]
            if !is_inside_tokio() {
                use tokio_util::compat::FuturesAsyncReadCompatExt;
                let stream = async_net::TcpStream::connect(address).await?;
                return tune((&stream).into()).map(|()| Box::new(stream.compat()) as _);
            }
            let stream = tokio::net::TcpStream::connect(address).await?;
            tune((&stream).into()).map(|()| Box::new(stream) as Box<dyn Stream>)
        })
    });
    Ok(futures::future::select_ok(attempts).await?.0)
}

/// Gives at least one address.
async fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let addresses: Vec<_> = match () {
        #[cfg(feature = "smol")]
        () if !is_inside_tokio() => async_net::resolve((host, port)).await?,
        () => tokio::net::lookup_host((host, port)).await?.collect(),
    };
    if addresses.is_empty() {
        Err(io::Error::other("the host has no address"))
    } else {
        Ok(addresses)
    }
}

/// Leads every name to one host, since redis-rs verifies the name that it dials.
pub(crate) struct Redirect(pub(crate) String);

impl AsyncDNSResolver for Redirect {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(resolve(&self.0, port).await?.into_iter()) as _) })
    }
}

#[cfg(feature = "smol")]
pub(crate) fn is_inside_tokio() -> bool {
    cfg!(feature = "tokio") && tokio::runtime::Handle::try_current().is_ok()
}
