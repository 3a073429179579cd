//! What the examples share. Run one with `cargo run --bin NAME`.

use dlock_testkit::Server;

/// The server in `DLOCK_URL`, or else a throwaway one that stops when this is dropped.
pub struct Redis {
    /// Where it is.
    pub url: String,
    _throwaway: Option<Server>,
}

impl Redis {
    /// Finds or starts the server.
    pub fn find() -> anyhow::Result<Self> {
        if let Ok(url) = std::env::var("DLOCK_URL") {
            return Ok(Self { url, _throwaway: None });
        }
        let server = Server::start()?;
        Ok(Self { url: server.url(), _throwaway: Some(server) })
    }

    /// A builder whose keys stay apart from those of any real application.
    pub fn builder(&self) -> dlock::Builder {
        dlock::builder(&self.url).prefix("dlock-example:")
    }
}

/// Compiles the code in the manual.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($page:ident: $path:literal,)*) => {
            $(#[doc = include_str!(concat!("../../", $path))] mod $page {})*
        };
    }

    pages! {
        readme: "README.md",
        blocking: "docs/blocking.md",
        deployment: "docs/deployment.md",
        election: "docs/election.md",
        fencing: "docs/fencing.md",
        latch: "docs/latch.md",
        migrating: "docs/migrating.md",
        multi_lock: "docs/multi-lock.md",
        mutex: "docs/mutex.md",
        once: "docs/once.md",
        partitions: "docs/partitions.md",
        plain_lock: "docs/plain-lock.md",
        pool: "docs/pool.md",
        redisson: "docs/redisson.md",
        reference: "docs/reference.md",
        rwlock: "docs/rwlock.md",
        semaphore: "docs/semaphore.md",
        testing: "docs/testing.md",
        tickets: "docs/tickets.md",
    }
}
