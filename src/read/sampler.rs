//! Tells from cold opens which tree a loader is sampling. Pure.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use crate::clock::Instant;
use crate::paths;

const SAMPLES_TO_TRIGGER: usize = 16;
const REMEMBERED_SAMPLES: usize = 128;
const REMEMBERED_FOR: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Sampler {
    recent: VecDeque<(Instant, String)>,
}

impl Sampler {
    /// Returns the folder to prefetch: the deepest with enough samples that are spread out in it.
    /// Where a quarter lie in one subfolder, that is the likelier dataset, and is prefetched by itself.
    pub fn observe(&mut self, path: &str, now: Instant) -> Option<String> {
        self.recent.retain(|(at, earlier)| now - *at < REMEMBERED_FOR && earlier != path);
        if self.recent.len() == REMEMBERED_SAMPLES {
            self.recent.pop_front();
        }
        self.recent.push_back((now, path.to_owned()));
        let folder = paths::folders_above(path).find(|folder| self.is_sampled(folder))?;
        self.recent.retain(|(_, path)| !path.starts_with(folder));
        Some(folder.to_owned())
    }

    fn is_sampled(&self, folder: &str) -> bool {
        let mut by_child: HashMap<&str, usize> = HashMap::new();
        for rest in self.recent.iter().filter_map(|(_, path)| path.strip_prefix(folder)) {
            *by_child.entry(rest.split('/').next().unwrap_or(rest)).or_default() += 1;
        }
        let samples: usize = by_child.values().sum();
        samples >= SAMPLES_TO_TRIGGER && by_child.values().all(|&count| count * 4 < samples)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn triggered(paths: impl Iterator<Item = String>) -> Vec<String> {
        let mut sampler = Sampler::default();
        let now = Instant::now();
        let mut trees = Vec::<String>::new();
        for path in paths {
            if !trees.iter().any(|tree| path.starts_with(tree)) {
                trees.extend(sampler.observe(&path, now));
            }
        }
        trees
    }

    #[test]
    fn a_shuffled_dataset_is_found_and_nothing_above_it() {
        let images = (0..200).map(|n| format!("sets/imagenet/train/class{}/{n}.jpg", n * 7 % 40));
        assert_eq!(triggered(["config.json".to_owned()].into_iter().chain(images)), ["sets/imagenet/train/"]);
    }

    #[test]
    fn two_jobs_do_not_make_their_common_parent_a_dataset() {
        assert_eq!(triggered((0..200).map(|n| format!("sets/{}/{n}.jpg", n % 2))), ["sets/0/", "sets/1/"]);
    }

    #[test]
    fn a_few_files_opened_often_trigger_nothing() {
        assert_eq!(triggered((0..200).map(|n| format!("data/{}", n % 3))), [""; 0]);
    }
}
