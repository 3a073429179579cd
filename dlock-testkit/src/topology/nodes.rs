use super::Options;
use crate::{Error, Proxy, Result, Server, ServerBuilder};

/// A deployment's data servers, and the addresses by which others know them.
#[derive(Debug)]
pub(super) struct Nodes {
    pub servers: Vec<Server>,
    /// One for each server, or none at all.
    pub proxies: Vec<Proxy>,
    pub settings: ServerBuilder,
}

impl Nodes {
    pub fn start(count: usize, options: &Options) -> Result<Self> {
        let servers = (0..count).map(|_| options.server.start()).collect::<Result<Vec<_>>>()?;
        let proxied = servers.iter().filter(|_| options.proxied);
        let proxies = proxied.map(|server| Proxy::start(server.port())).collect::<Result<_>>()?;
        Ok(Self { servers, proxies, settings: options.server.clone() })
    }

    pub fn index_of(&self, server: &Server) -> Result<usize> {
        let index = self.servers.iter().position(|ours| ours == server);
        index.ok_or_else(|| Error::invalid("that server is no data server of this deployment"))
    }

    pub fn proxy_of(&self, server: &Server) -> Option<&Proxy> {
        self.proxies.get(self.index_of(server).ok()?)
    }

    pub fn public_port(&self, server: &Server) -> u16 {
        self.proxy_of(server).map_or(server.port(), Proxy::port)
    }

    pub fn at_public_port(&self, port: u16) -> Result<&Server> {
        let server = self.servers.iter().find(|server| self.public_port(server) == port);
        server.ok_or_else(|| Error::invalid(format!("no server here announces port {port}")))
    }

    pub fn url_of(&self, server: &Server) -> String {
        self.proxy_of(server).map_or(server.url(), |proxy| self.settings.url("", proxy.port()))
    }

    pub fn all_but(&self, server: &Server) -> Vec<&Server> {
        self.servers.iter().filter(|other| *other != server).collect()
    }
}

pub(super) fn running<'a>(servers: impl IntoIterator<Item = &'a Server>) -> Vec<&'a Server> {
    servers.into_iter().filter(|server| server.is_running()).collect()
}

/// The answer that most of the running `servers` give.
pub(super) fn prevailing<T: PartialEq + Clone>(
    servers: &[Server],
    ask: impl Fn(&Server) -> Result<T>,
) -> Result<T> {
    let answers: Vec<T> = running(servers).into_iter().flat_map(ask).collect();
    let support = |answer: &&T| answers.iter().filter(|other| other == answer).count();
    answers.iter().max_by_key(support).cloned().ok_or_else(|| Error::invalid("no server answers"))
}

/// Whether `check` holds for each of the running `servers`.
pub(super) fn all_running<'a>(
    servers: impl IntoIterator<Item = &'a Server>,
    check: impl Fn(&Server) -> Result<bool>,
) -> Result<bool> {
    running(servers).into_iter().try_fold(true, |so_far, server| Ok(so_far && check(server)?))
}

/// The `node=` parameters of a URL that names several servers.
pub(super) fn node_parameters(ports: &[u16]) -> String {
    ports.iter().map(|port| format!("node=127.0.0.1:{port}")).collect::<Vec<_>>().join("&")
}
