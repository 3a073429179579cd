//! Settings in the URL, and passwords in files.

use std::fs;

use dlock_testkit::{Deployment, Proxy, Server, Topology};

use crate::site::{Site, eventually};

#[test]
fn an_evicting_server_is_accepted_by_the_option_or_the_url() {
    let site = Site::single();
    site.server().set_config("maxmemory", "1gb").unwrap();
    site.server().set_config("maxmemory-policy", "allkeys-lru").unwrap();
    site.sh("dlock run x true").exits(78).mentions("--accept-eviction");
    site.sh("dlock run --accept-eviction x true").exits(0);
    site.sh("dlock run --url $DLOCK_URL?accept_eviction x true").exits(0);
}

#[test]
fn the_url_vouches_for_a_server_that_hides_info() {
    let site = Site::single();
    site.server().query::<()>(&["ACL", "SETUSER", "default", "-info"]).unwrap();
    site.sh("dlock run --url $DLOCK_URL?replicas=0 x true").exits(78);
    site.sh("dlock run --url \"$DLOCK_URL?assume_no_eviction&replicas=0\" x true").exits(0);
}

#[test]
fn the_urls_horizon_counts_unless_the_option_is_given() {
    let site = Site::single();
    site.sh("dlock ls --url $DLOCK_URL?horizon=1s").exits(64).mentions("horizon");
    site.sh("dlock ls --url $DLOCK_URL?horizon=1s --horizon 20s").exits(0);
}

#[test]
fn a_quorums_urls_must_agree_on_settings() {
    let site = Site::at("127.0.0.1:1?accept_eviction 127.0.0.1:2 127.0.0.1:3");
    site.sh("dlock ls").exits(64).mentions("the same");
}

#[test]
fn a_holder_reads_its_password_file_anew() {
    let server = Server::start().unwrap();
    let site = Site::at(&format!("redis://app@127.0.0.1:{}", server.port()));
    let rotate = |password: &str| {
        let rules = format!("ACL SETUSER app on resetpass >{password} ~* &* +@all");
        server.query::<()>(&rules.split(' ').collect::<Vec<_>>()).unwrap();
        fs::write(site.path("secret"), format!("{password}\n")).unwrap();
    };
    site.sh("dlock ls --password-file secret").exits(64).mentions("--password-file");
    rotate("old");
    let holder = site.hold("--password-file secret x");
    rotate("new");
    assert!(server.query::<u64>(&["CLIENT", "KILL", "USER", "app"]).unwrap() > 0);
    eventually("a new login", || {
        server.query::<String>(&["CLIENT", "LIST"]).unwrap().contains("user=app")
    });
    site.sh("dlock run --password-file secret -n x true").exits(1);
    holder.stop();
}

#[test]
fn a_misplaced_dotnet_string_is_not_quoted() {
    Site::at("").sh("dlock cache,password=hunter2 ls").exits(64).omits("hunter2");
}

#[test]
fn an_announced_address_is_dialed_where_it_is_mapped() {
    let site = Site::of(Deployment::start(Topology::Sentinel).unwrap());
    let primary = site.deployment().primaries().unwrap()[0].port();
    let forward = Proxy::start(primary).unwrap();
    let pairs = format!("unused=unused,127.0.0.1:{primary}=127.0.0.1:{}", forward.port());
    for line in [format!("dlock --map-address {pairs}"), format!("DLOCK_MAP_ADDRESS={pairs} dlock")]
    {
        forward.reset_counts();
        site.sh(&format!("{line} run x true")).exits(0);
        assert!(forward.script_calls() > 0);
    }
    site.sh("dlock ls --map-address primary").exits(64).mentions("FROM=TO");
}

#[test]
fn sentinels_get_their_password_from_a_variable_or_a_file() {
    let site = Site::of(Deployment::start(Topology::Sentinel).unwrap());
    for sentinel in site.deployment().as_sentinel().unwrap().sentinels() {
        sentinel.query::<()>(&["ACL", "SETUSER", "default", "resetpass", ">a b@c"]).unwrap();
    }
    site.sh("DLOCK_SENTINEL_PASSWORD=hunter2 dlock ls").exits(77).omits("hunter2");
    site.sh("DLOCK_SENTINEL_PASSWORD='a b@c' dlock run x true").exits(0);
    site.sh("dlock ls --sentinel-password-file secret")
        .exits(64)
        .mentions("--sentinel-password-file");
    fs::write(site.path("secret"), "a b@c\n").unwrap();
    site.sh("DLOCK_SENTINEL_PASSWORD=hunter2 dlock run --sentinel-password-file secret x true")
        .exits(0);
    site.sh("DLOCK_SENTINEL_PASSWORD_FILE=secret dlock run x true").exits(0);
}
