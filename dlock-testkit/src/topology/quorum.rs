use super::{Options, nodes::Nodes};
use crate::{Error, Result, Server};

/// Servers that know nothing of each other, for algorithms that ask a majority.
#[derive(Debug)]
pub struct Quorum {
    pub(super) nodes: Nodes,
}

impl Quorum {
    /// Starts `size` servers.
    pub fn start(size: usize) -> Result<Self> {
        Self::start_with(&Options::default().quorum_size(size))
    }

    /// Starts a quorum of another shape.
    pub fn start_with(options: &Options) -> Result<Self> {
        if options.quorum_size == 0 {
            return Err(Error::invalid("a quorum needs at least one server"));
        }
        Ok(Self { nodes: Nodes::start(options.quorum_size, options)? })
    }

    /// A URL for each of the [`servers`](Self::servers).
    pub fn urls(&self) -> Vec<String> {
        self.servers().iter().map(|server| self.nodes.url_of(server)).collect()
    }

    /// The servers.
    pub fn servers(&self) -> &[Server] {
        &self.nodes.servers
    }
}
