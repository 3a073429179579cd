//! What the topologies with replicas share.

use redis::InfoDict;

use super::nodes::all_running;
use crate::{Result, Server};

/// Makes `replica` follow the server at `port`, across its restarts too.
pub(super) fn follow(replica: &Server, port: u16) -> Result<()> {
    replica.query::<()>(&["REPLICAOF", "127.0.0.1", &port.to_string()])?;
    replica.query(&["CONFIG", "REWRITE"])
}

pub(super) fn is_primary(server: &Server) -> Result<bool> {
    Ok(server.info("role")? == "master")
}

/// Whether each of `replicas`, which must be running, follows `primary` and confirms its writes.
pub(super) fn are_confirming(primary: &Server, replicas: &[&Server]) -> Result<bool> {
    let history = primary.info("master_replid")?;
    let follows = |replica: &Server| {
        Ok(replica.info("master_link_status")? == "up" && replica.info("master_replid")? == history)
    };
    if !all_running(replicas.iter().copied(), follows)? {
        return Ok(false);
    }
    // The primary may have missed a new replica's first acknowledgement; the next takes a second.
    // This command has no reply.
    let acknowledge = redis::cmd("REPLCONF").arg("GETACK").arg("*").get_packed_command();
    for replica in replicas {
        replica.connection()?.send_packed_command(&acknowledge)?;
    }
    // A message is replicated like a write, but leaves no key. A Cluster does not replicate it;
    // there the primary's pings move the offset.
    let (confirmed, info): (usize, InfoDict) = redis::pipe()
        .publish("dlock-testkit", "")
        .ignore()
        .add_command(redis::cmd("WAIT").arg(replicas.len()).arg(20).clone())
        .add_command(redis::cmd("INFO").arg("replication").clone())
        .query(&mut primary.connection()?)?;
    // A replica counts as online before its first acknowledgement, which starts the stream.
    let streaming = (0..)
        .map_while(|index| info.get::<String>(&format!("slave{index}")))
        .filter(|line| line.contains("state=online") && !line.contains("offset=0,"));
    Ok(confirmed.min(streaming.count()) >= replicas.len())
}
