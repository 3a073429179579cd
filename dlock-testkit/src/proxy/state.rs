//! What a proxy's handle and its connections share.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{Fault, Request, Rule, disguise::Disguise, link::Link};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Mode {
    #[default]
    Forward,
    Refuse,
    Blackhole,
    Stopped,
}

pub(super) struct PendingRule {
    pub matches: Box<dyn Fn(&Request) -> bool + Send>,
    pub fault: Fault,
    pub handle: Rule,
}

#[derive(Default)]
pub(super) struct State {
    pub server_port: u16,
    pub mode: Mode,
    pub latency: Duration,
    pub drop_pushes: bool,
    pub repeat_scripts: bool,
    pub disguise: Disguise,
    pub rules: Vec<PendingRule>,
    pub requests: BTreeMap<String, u64>,
    pub lock_calls: u64,
    pub links: Vec<Arc<Link>>,
}

impl State {
    /// Counts a request, and decides what happens to it.
    pub fn judge(&mut self, request: &Request, login: &[Request]) -> Option<Fault> {
        *self.requests.entry(request.name().to_owned()).or_default() += 1;
        self.lock_calls += u64::from(request.is_script() && !request.is_on_term());
        let Some(index) = self.rules.iter().position(|rule| (rule.matches)(request)) else {
            return (self.repeat_scripts && request.is_script()).then_some(Fault::Repeat);
        };
        let rule = self.rules.remove(index);
        rule.handle.fire(request, login, self.server_port);
        Some(rule.fault)
    }

    /// Whether `link` may carry something now. One that loses anything is silent from then on.
    pub fn carries(&self, link: &Link) -> bool {
        if self.mode == Mode::Blackhole {
            link.silence();
        }
        !link.is_silent()
    }

    pub fn close_links(&mut self, doomed: impl Fn(&Link) -> bool) {
        self.links.extract_if(.., |link| doomed(link)).for_each(|link| link.close());
    }
}
