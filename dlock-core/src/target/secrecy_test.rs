//! Whatever is pasted, no error or `Debug` holds the secret.

use super::Target;

/// `$` stands for the secret.
const PASTED: &[&str] = &[
    "redis://:$@cache:6379/0",
    "rediss://app:$@cache#insecure",
    "redis://$@cache",
    "$@cache:6379",
    "app:$@cache",
    "redis://cache?password=$",
    "redis://cache&password=$",
    "redis://cache,password=$",
    "redis://cache;password=$",
    "redis://cache?replicas=1?password=$",
    "redis://cache?horizon=1m,password=$",
    "redis-cluster://a?node=:$@b:7000",
    "redis-cluster://a?node=b,password=$",
    "redis-sentinel://s?sentinelServiceName=m&sentinelPassword=$",
    "redis-sentinel://s?sentinelServiceName=m?sentinelPassword=$",
    "redis+unix:///run/redis.sock?pass=$",
    "redis+unix:///run/redis.sock&pass=$",
    "unix://:$@/run/redis.sock",
    "cache,password=$,abortConnect=False",
    "cache:6380,ssl=True,password=$",
    "cache:6380;password=$;ssl=True",
    "password=$,cache:6379",
    "s1,s2,serviceName=m,password=$",
    "Host=cache;Password=$",
    "cache:6379:$",
    "redis-cli -h cache -a $",
    "redis-cli --tls -u redis://default:$@cache:6379",
    "REDIS_URL=redis://:$@cache",
];
const WRAPPED: [(&str, &str); 5] = [("", ""), ("", ""), (" ", "\n"), ("\"", "\""), ("<", ">")];
const SIGNS: &[u8] = b"+/=@:,;?#%& !$*[]\\'\"-_.";
/// Each part of a secret has this, so that a leak of any part shows.
const MARK: &str = "zq";

#[test]
fn no_error_or_debug_holds_the_secret() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for pasted in PASTED.iter().cycle().take(20_000) {
        let mut secret = format!("{MARK}{}", random.u16(..));
        for _ in 0..random.usize(..4) {
            secret.push(SIGNS[random.usize(..SIGNS.len())].into());
            secret += MARK;
        }
        if pasted.ends_with(":$") {
            // With an @, that is a well-formed USER:PASSWORD@HOST, whose host is no secret.
            secret = secret.replace('@', "");
        }
        let (before, after) = WRAPPED[random.usize(..WRAPPED.len())];
        let text = format!("{before}{}{after}", pasted.replace('$', &secret));
        let outcome = Target::parse_with_options(&text);
        let shown = format!("{outcome:?}").to_lowercase();
        assert!(!shown.contains(MARK), "{text} gives {shown}");
        accepted += usize::from(outcome.is_ok());
    }
    assert!(accepted > 1000, "only {accepted} were accepted, so Debug was hardly tried");
}
