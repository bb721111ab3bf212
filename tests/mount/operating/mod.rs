//! What operators use: metrics, `top`, `profile`, `doctor`, `bench`, `size`, fstab and systemd.

mod deploying;
mod sizing;
mod watching;
