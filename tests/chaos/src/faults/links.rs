//! Faults on the proxies between clients and servers, and between a primary and its replicas.

use std::ops::Range;

use dlock_testkit::{Fault, Proxy, Then};

use super::Injector;
use dlock_workload::clock::some_millis;

/// From well within a lease to well past it.
const OUTAGE_MILLIS: Range<u64> = 100..2500;
const MANGLED_REQUESTS: usize = 8;

impl Injector<'_, '_> {
    pub(super) fn cut_links(&mut self) {
        self.stage.some_links(&mut self.random).into_iter().for_each(Proxy::cut);
    }

    pub(super) fn refuse_links(&mut self) {
        self.impair(Proxy::refuse, Proxy::heal);
    }

    pub(super) fn blackhole_links(&mut self) {
        self.impair(Proxy::blackhole, Proxy::heal);
    }

    pub(super) fn delay_links(&mut self) {
        let latency = some_millis(&mut self.random, 5..400);
        self.impair(|link| link.set_latency(latency), |link| link.set_latency(Default::default()));
    }

    pub(super) fn drop_wake_ups(&mut self) {
        self.impair(|link| link.drop_pushes(true), |link| link.drop_pushes(false));
    }

    pub(super) fn mangle_requests(&mut self) {
        let links = self.stage.some_links(&mut self.random);
        let mut rules = Vec::new();
        for link in links.iter().cycle().take(MANGLED_REQUESTS) {
            let then = if self.random.bool() { Then::Close } else { Then::Silence };
            let delay = some_millis(&mut self.random, 10..1500);
            let faults = [
                Fault::DropRequest(then),
                Fault::DropReply(then),
                Fault::DelayRequest(delay),
                Fault::DelayReply(delay),
                Fault::Repeat,
                Fault::Observe,
            ];
            rules.push(link.on_next_script(faults[self.random.usize(..faults.len())]));
            self.linger(0..100);
        }
        // Each arrives once more, late. The server may well refuse it.
        for rule in rules {
            self.linger(0..100);
            let _ = rule.deliver();
        }
        for link in links {
            link.clear_rules();
            link.heal();
        }
    }

    fn impair(&mut self, begin: impl Fn(&Proxy), end: impl Fn(&Proxy)) {
        let links = self.stage.some_links(&mut self.random);
        links.iter().copied().for_each(begin);
        self.linger(OUTAGE_MILLIS);
        links.into_iter().for_each(end);
    }
}
