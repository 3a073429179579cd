//! How much memory a process uses.

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

/// Zero if the process has gone.
pub fn resident_bytes(process_id: u32) -> u64 {
    let pid = Pid::from_u32(process_id);
    let mut system = System::new();
    let memory = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, memory);
    system.process(pid).map_or(0, |process| process.memory())
}
