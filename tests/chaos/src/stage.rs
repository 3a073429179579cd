//! The servers of one topology, and the links to them that can be broken.

use dlock_testkit::{Deployment, Options, Proxy, Server, ServerBuilder, Topology};

use dlock_workload::locks::WORKERS;

pub struct Stage {
    pub deployment: Deployment,
    /// For each worker, its own way to each URL. Empty under Sentinel and in a Cluster, where
    /// clients are told the addresses, and so share one proxy for each server.
    pub doors: Vec<Vec<Proxy>>,
    /// Keeps a quorum's counter.
    store: Option<Server>,
}

impl Stage {
    pub fn start(topology: Topology, server: &ServerBuilder) -> anyhow::Result<Self> {
        let options = Options::default().server(server.clone());
        let options = match topology {
            Topology::Single => {
                // A short log keeps restarts quick.
                options
                    .server(server.clone().persistent().config("auto-aof-rewrite-min-size", "4mb"))
            }
            Topology::Replicated => options.replicas(2),
            Topology::Sentinel | Topology::Cluster => options.proxied(),
            Topology::Quorum => options,
        };
        let deployment = Deployment::start_with(topology, &options)?;
        let mut doors = Vec::new();
        if deployment.proxies().is_empty() {
            for _ in 0..WORKERS {
                let primaries = deployment.primaries()?.into_iter();
                doors.push(primaries.map(|it| Proxy::start(it.port())).collect::<Result<_, _>>()?);
            }
        }
        let store = (topology == Topology::Quorum).then(|| server.start()).transpose()?;
        Ok(Self { deployment, doors, store })
    }

    pub fn urls_for(&self, seat: usize) -> Vec<String> {
        match self.doors.get(seat) {
            Some(doors) => doors.iter().map(Proxy::url).collect(),
            None => self.deployment.urls(),
        }
    }

    pub fn store_url(&self) -> Option<String> {
        self.store.as_ref().map(Server::url)
    }

    /// The links for one fault to strike: that of one server if they are shared, and otherwise
    /// any of the workers' and the replicas' own.
    pub fn some_links(&self, random: &mut fastrand::Rng) -> Vec<&Proxy> {
        if let Some(shared) = random.choice(self.deployment.proxies()) {
            return vec![shared];
        }
        let mut links: Vec<_> = self.doors.iter().flatten().collect();
        links.extend(self.replication_links());
        random.shuffle(&mut links);
        links.truncate(random.usize(1..=links.len()));
        links
    }

    /// The links that carry replication and nothing else.
    pub fn replication_links(&self) -> Vec<&Proxy> {
        let Some(replicated) = self.deployment.as_replicated() else { return Vec::new() };
        replicated.replicas().into_iter().flat_map(|replica| replicated.link(replica)).collect()
    }
}
