//! Logs and metrics, and what must never be in them.

use std::io;
use std::sync::{Arc, Mutex};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![SINGLE, own_process => [
        events_tell_the_story_of_a_hold,
        events_tell_the_story_of_a_term,
        an_outage_is_logged_once_and_so_is_its_end,
        metrics_count_each_outcome_and_the_gauges_return_to_zero,
        metrics_have_no_names_as_labels,
        no_password_reaches_a_log_an_error_or_debug,
    ]]
}

/// Text that any thread can add to.
#[derive(Clone, Default)]
struct Transcript(Arc<Mutex<Vec<u8>>>);

impl Transcript {
    /// Everything that this process logs from now on, the Redis clients included.
    fn of_logs() -> Self {
        let logs = Self::default();
        let writer = logs.clone();
        let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
        subscriber.with_writer(move || writer.clone()).init();
        logs
    }

    fn add(&self, bytes: impl AsRef<[u8]>) {
        self.0.lock().unwrap().extend(bytes.as_ref());
    }

    fn lines_with(&self, text: &str) -> Vec<String> {
        let all = String::from_utf8_lossy(&self.0.lock().unwrap()).into_owned();
        all.lines().filter(|line| line.contains(text)).map(String::from).collect()
    }
}

impl io::Write for Transcript {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.add(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Notes each change of a gauge.
struct Steps(Transcript, Key);

impl metrics::GaugeFn for Steps {
    fn increment(&self, by: f64) {
        self.0.add(format!("{} +{by}\n", self.1.name()));
    }

    fn decrement(&self, by: f64) {
        self.0.add(format!("{} -{by}\n", self.1.name()));
    }

    fn set(&self, to: f64) {
        self.0.add(format!("{} ={to}\n", self.1.name()));
    }
}

/// Notes each metric that is described, and each that is used, with its labels.
impl metrics::Recorder for Transcript {
    fn describe_counter(&self, name: KeyName, _: Option<Unit>, _: SharedString) {
        self.add(format!("described {}\n", name.as_str().trim_start_matches("dlock_")));
    }

    fn describe_gauge(&self, name: KeyName, _: Option<Unit>, _: SharedString) {
        self.add(format!("described {}\n", name.as_str().trim_start_matches("dlock_")));
    }

    fn describe_histogram(&self, name: KeyName, _: Option<Unit>, _: SharedString) {
        self.add(format!("described {}\n", name.as_str().trim_start_matches("dlock_")));
    }

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        self.add(format!("{key}\n"));
        Counter::noop()
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        self.add(format!("{key}\n"));
        Gauge::from_arc(Arc::new(Steps(self.clone(), key.clone())))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        self.add(format!("{key}\n"));
        Histogram::noop()
    }
}

const NAME: &str = "order:17";

/// One hold that is released, and one that is lost after its renewals fail.
async fn release_one_and_lose_one(cx: &Context) -> Result<()> {
    let locks = cx.with_lease(SHORT_LEASE).connect().await?;
    locks.mutex(NAME).lock().await?.release().await?;
    let guard = locks.mutex(NAME).lock().await?;
    cx.proxy().refuse();
    soon("the lease ends", guard.lost()).await
}

async fn events_tell_the_story_of_a_hold(cx: Context) -> Result<()> {
    let logs = Transcript::of_logs();
    release_one_and_lose_one(&cx.with_proxy()?).await?;
    for (level, event) in
        [("DEBUG", "acquired"), ("DEBUG", "released"), ("WARN", "renewal failed"), ("WARN", "lost")]
    {
        let is_it = |line: &String| line.contains(level) && line.contains(NAME);
        let is_logged = async || Ok(logs.lines_with(&format!("dlock: {event}")).iter().any(is_it));
        eventually(&format!("{event:?} is logged"), is_logged).await?;
    }
    Ok(())
}

async fn events_tell_the_story_of_a_term(cx: Context) -> Result<()> {
    let (logs, cx) = (Transcript::of_logs(), cx.with_own_servers(&Options::default())?);
    let count = |event: &str| logs.lines_with(&format!("dlock: {event}")).len();
    let events = ["term ", "new locks are paused", "claimed back", "in doubt"];
    let reach = async |counts: [usize; 4]| {
        let what = format!("{events:?} are logged {counts:?} times");
        eventually(&what, async || Ok(events.map(count) == counts)).await
    };
    let _guard = cx.connect().await?.mutex(NAME).lock().await?;
    reach([1, 0, 0, 0]).await?;

    cx.server().query::<()>(&["FLUSHALL"])?;
    reach([2, 1, 1, 0]).await?;
    assert!(logs.lines_with("new locks are paused")[0].contains("may have lost data"));
    assert!(logs.lines_with("claimed back")[0].contains(NAME));

    let primary = format!("127.0.0.1 {}", cx.server().port());
    let replica = Server::builder().config("replicaof", primary).start()?;
    eventually("it is in sync", async || Ok(replica.info("master_link_status")? == "up")).await?;
    replica.kill()?;
    reach([2, 1, 1, 1]).await
}

async fn an_outage_is_logged_once_and_so_is_its_end(cx: Context) -> Result<()> {
    let (logs, cx) = (Transcript::of_logs(), cx.with_proxy()?);
    let counts =
        || ["the server is out of reach", "the server is back"].map(|it| logs.lines_with(it).len());
    let _guard = cx.connect().await?.mutex(NAME).lock().await?;
    cx.proxy().refuse();
    eventually("the outage is logged", async || Ok(counts() == [1, 0])).await?;
    sleep(SLACK).await;
    cx.proxy().heal();
    eventually("its end is logged", async || Ok(counts() == [1, 1])).await
}

async fn metrics_count_each_outcome_and_the_gauges_return_to_zero(cx: Context) -> Result<()> {
    let (used, cx) = (Transcript::default(), cx.with_proxy()?);
    metrics::set_global_recorder(used.clone())?;
    let count = |text: &str| used.lines_with(text).len();
    let gauges = || {
        ["held", "waiting"]
            .map(|it| count(&format!("dlock_{it} +1")) - count(&format!("dlock_{it} -1")))
    };
    let builder =
        cx.builder().connect_timeout(SLACK).metrics_group(|name| name.replace(":17", "s"));
    let mutex = builder.connect().await?.mutex(NAME);

    let (guard, mut waiting) = (mutex.lock().await?, mutex.lock());
    assert!(stays_pending(&mut waiting).await);
    assert_eq!(gauges(), [1, 1]);
    drop(waiting);
    assert_matches!(mutex.try_lock().await, Ok(None));
    assert_matches!(mutex.lock().timeout(A_WHILE).await, Err(Error::TimedOut(_)));
    guard.release().await?;
    cx.proxy().refuse();
    assert_matches!(mutex.try_lock().await, Err(Error::Unreachable(_)));

    assert_eq!(gauges(), [0, 0]);
    for metric in ["acquires_total", "wait_seconds"] {
        for outcome in ["acquired", "cancelled", "busy", "timed_out", "unreachable"] {
            let labels = format!("kind = mutex, group = orders, outcome = {outcome}");
            assert_eq!(count(&format!("dlock_{metric}, [{labels}]")), 1, "{metric}: {labels}");
        }
    }
    eventually("the outage is counted", async || Ok(count("dlock_outages_total") == 1)).await?;
    for line in used.lines_with("Key(dlock_") {
        let name =
            line.trim_start_matches("Key(dlock_").split([',', ')']).next().unwrap_or_default();
        assert_ne!(count(&format!("described {name}")), 0, "{name}");
    }
    Ok(())
}

async fn metrics_have_no_names_as_labels(cx: Context) -> Result<()> {
    let used = Transcript::default();
    metrics::set_global_recorder(used.clone())?;
    release_one_and_lose_one(&cx.with_proxy()?).await?;
    for metric in ["wait_seconds", "hold_seconds", "renewal_failures_total", "losses_total"] {
        let is_recorded = async || Ok(!used.lines_with(&format!("dlock_{metric}")).is_empty());
        eventually(&format!("{metric} is recorded"), is_recorded).await?;
    }
    assert_eq!(used.lines_with(NAME), [""; 0]);
    Ok(())
}

async fn no_password_reaches_a_log_an_error_or_debug(cx: Context) -> Result<()> {
    const SECRET: &str = "hunter2";
    let server = Server::builder().password(SECRET);
    let cx = cx.with_own_servers(&Options::default().server(server.clone()).proxied())?;
    let without_hello = server.config("rename-command", "HELLO \"\"").start()?;
    // Before logs are kept: this server quotes the login, and fred logs its reply as it is.
    let quoted = cx.builder_for(without_hello.url()).connect().await;
    assert_matches!(quoted, Err(error) if !format!("{error:?}").contains(SECRET));

    let (seen, url) = (Transcript::of_logs(), cx.server().url());
    let show = |value: &dyn std::fmt::Debug| seen.add(format!("{value:?}\n"));

    let locks = cx.connect().await?;
    let (mutex, guard) = (locks.mutex("a"), locks.mutex("a").lock().await?);
    show(&(&locks, &mutex, mutex.lock(), &guard, locks.latch("b").wait(), locks.election("c")));
    show(&(locks.once("d", LONG_LEASE), locks.multi(["e"]), locks.servers().await));
    release_one_and_lose_one(&cx).await?;

    let failing = [
        cx.builder(),
        cx.builder_for(&url).password(format!("{SECRET}, mistyped")),
        cx.builder_for(url.replace("redis", "http")),
        cx.builder_for(format!("{url}/not-a-number")),
        cx.builder_for(format!("{url}?unknown={SECRET}")),
        cx.builder_for(url.replace("redis://", "")),
        cx.builder_for(url.replace(SECRET, &format!("/{SECRET}"))),
        cx.builder_for(redis::Client::open(&*url)?).database(99),
        cx.builder_for(fred::types::config::Config::from_url(&url)?).database(99),
    ];
    for builder in failing {
        show(&builder);
        show(&builder.connect_timeout(SLACK).connect().await.map_err(|it| it.to_string()));
    }
    assert_ne!(seen.lines_with("WRONGPASS"), [""; 0]);
    let as_bytes = format!("{:?}", SECRET.as_bytes());
    for spelling in [SECRET, as_bytes.trim_matches(['[', ']'])] {
        assert_eq!(seen.lines_with(spelling), [""; 0]);
    }
    Ok(())
}
