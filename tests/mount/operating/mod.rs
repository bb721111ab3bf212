//! What operators use: metrics, `top`, `profile`, `doctor`, `bench`, `size`, fstab and systemd.

mod deploying;
mod health;
mod sizing;
mod watching;

use crate::support::Mount;

fn get(mount: &Mount, address: &str, path: &str) -> String {
    mount.shell(&format!("curl -s -w '\\n%{{http_code}}' http://{address}{path}")).succeeds().out
}

fn metric(page: &str, name: &str) -> f64 {
    page.lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
        .unwrap_or_else(|| panic!("no {name} in {page}"))
}
