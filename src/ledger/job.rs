//! Which training job a process belongs to, by its environment.

use std::sync::Arc;
use std::time::Duration;

const MAX_NAME_CHARACTERS: usize = 200;
/// Short, because thread ids are reused.
const REMEMBERED_FOR: Duration = Duration::from_secs(10);

pub fn job_in(variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    let variable = |name| variable(name).filter(|value| !value.trim().is_empty());
    let slurm = || {
        let id = variable("SLURM_JOB_ID")?;
        let name = variable("SLURM_JOB_NAME").map(|name| format!(":{name}")).unwrap_or_default();
        Some(format!("slurm:{id}{name}"))
    };
    // A pod's host name is its own name, unless its spec passes a better one down.
    let pod =
        || variable("KUBERNETES_SERVICE_HOST").and(["JOB_NAME", "POD_NAME", "HOSTNAME"].into_iter().find_map(variable));
    let name = variable("TIERFS_JOB").or_else(slurm).or_else(|| Some(format!("k8s:{}", pod()?)))?;
    Some(format!("{:.MAX_NAME_CHARACTERS$}", name.trim()))
}

pub struct JobNames {
    of_mount: Option<Arc<str>>,
    by_thread: moka::sync::Cache<u32, Option<Arc<str>>>,
}

impl JobNames {
    pub(super) fn new(of_mount: Option<String>) -> Self {
        Self {
            of_mount: of_mount.map(Into::into),
            by_thread: moka::sync::Cache::builder().max_capacity(4096).time_to_live(REMEMBERED_FOR).build(),
        }
    }

    pub(super) fn of_mount(&self) -> Option<String> {
        self.of_mount.as_deref().map(str::to_owned)
    }

    /// The mount's own job stands in where the kernel does not let us look.
    pub fn of_thread(&self, thread: u32) -> Option<Arc<str>> {
        self.by_thread.get_with(thread, || job_of(thread).map(Into::into)).or_else(|| self.of_mount.clone())
    }
}

fn job_of(thread: u32) -> Option<String> {
    let environment = std::fs::read(format!("/proc/{thread}/environ")).ok()?;
    let environment = String::from_utf8_lossy(&environment);
    let value_of = |name: &str| environment.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='));
    job_in(|name| value_of(name).map(str::to_owned))
}
