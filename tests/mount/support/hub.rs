//! A mock of the Hugging Face Hub on loopback, with a second server for the files that it redirects to.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use s3s::Body;
use serde_json::{Value, json};
use sha2::Digest;

use super::{Mount, serve};

/// The one token that the mock takes.
pub const HUB_TOKEN: &str = "hf_testtokentesttoken";
/// Larger files are in LFS, and come from the second server.
const LARGEST_IN_GIT: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ask {
    Revision,
    Tree,
    Resolve,
    /// Where the Hub sends a request for a file that is in git.
    Blob,
    /// A signed URL on the second server.
    Signed,
}

#[derive(Clone, Debug)]
pub struct Asked {
    pub ask: Ask,
    /// The path and the query.
    pub target: String,
    pub is_at_second_host: bool,
    pub authorization: Option<String>,
}

#[derive(Clone, Copy)]
pub enum HubFault {
    Status(u16),
    /// It says to wait this many seconds.
    RateLimit(u64),
    Delay(Duration),
    /// A byte in the middle of the file is wrong.
    Corrupt,
    IgnoreRange,
    /// It sends, and names, the bytes that follow those that were asked for.
    ShiftRange,
    /// It sends half of the range, and says so.
    HalveRange,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Visibility {
    #[default]
    Public,
    Gated,
    Private,
}

#[derive(Clone)]
struct File {
    bytes: Bytes,
    digest: String,
}

type Files = BTreeMap<String, File>;
type FaultRule = Box<dyn FnMut(&Asked) -> Option<HubFault> + Send>;

#[derive(Default)]
struct Repository {
    visibility: Visibility,
    /// From a branch or a tag to its commit.
    refs: HashMap<String, String>,
    commits: HashMap<String, Files>,
}

#[derive(Default)]
struct State {
    /// By name, as in `datasets/lab/set` or `lab/model`.
    repositories: HashMap<String, Repository>,
    renames: HashMap<String, String>,
    by_digest: HashMap<String, Bytes>,
    page_size: usize,
    second_host: String,
    /// What the links to further pages start with.
    link_host: String,
    /// Only the URLs that were signed with this are valid.
    signing_key: u64,
    commit_count: u64,
    asked: Vec<Asked>,
    sent_bytes: usize,
    fault: Option<FaultRule>,
}

/// What a URL names.
struct Route {
    ask: Ask,
    repository: String,
    revision: String,
    path: String,
}

pub struct Hub {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn new() -> Self {
        let state = Arc::new(Mutex::new(State { page_size: 1000, ..State::default() }));
        let [url, second_host] = [false, true].map(|is_second_host| {
            let state = state.clone();
            serve(move |request| answer(state.clone(), request, is_second_host))
        });
        state.lock().second_host = second_host;
        Self { url, state }
    }

    /// Not started yet. `source` is what follows `hf://`.
    pub fn mount(&self, source: &str) -> Mount {
        self.mount_with(&format!("hf://{source} mnt"))
    }

    pub fn mount_with(&self, arguments: &str) -> Mount {
        Mount::with_arguments(arguments)
            .variable("HF_ENDPOINT", &self.url)
            .variable("TIERFS_CACHE_DIR", "cache")
            .variable("TIERFS_PREFETCH", "off")
    }

    /// Points a ref at a new commit that has exactly these files, and returns its id.
    pub fn commit(&self, repository: &str, reference: &str, files: &[(&str, &[u8])]) -> String {
        let mut state = self.state.lock();
        state.commit_count += 1;
        let id = hex::encode(sha1::Sha1::digest(state.commit_count.to_le_bytes()));
        let files: Files = files.iter().map(|(path, bytes)| (path.to_string(), File::new(bytes))).collect();
        state.by_digest.extend(files.values().map(|file| (file.digest.clone(), file.bytes.clone())));
        let repository = state.repositories.entry(repository.to_owned()).or_default();
        repository.commits.insert(id.clone(), files);
        repository.refs.insert(reference.to_owned(), id.clone());
        id
    }

    pub fn set_visibility(&self, repository: &str, visibility: Visibility) {
        self.state.lock().repositories.get_mut(repository).unwrap().visibility = visibility;
    }

    pub fn rename(&self, from: &str, to: &str) {
        let mut state = self.state.lock();
        let repository = state.repositories.remove(from).unwrap();
        state.repositories.insert(to.to_owned(), repository);
        state.renames.insert(from.to_owned(), to.to_owned());
    }

    pub fn set_page_size(&self, entries: usize) {
        self.state.lock().page_size = entries;
    }

    pub fn link_pages_to_second_host(&self) {
        let mut state = self.state.lock();
        state.link_host = state.second_host.clone();
    }

    pub fn expire_urls(&self) {
        self.state.lock().signing_key += 1;
    }

    pub fn fail(&self, rule: impl FnMut(&Asked) -> Option<HubFault> + Send + 'static) {
        self.state.lock().fault = Some(Box::new(rule));
    }

    pub fn heal(&self) {
        self.state.lock().fault = None;
    }

    /// The requests since the last call.
    pub fn take(&self) -> Vec<Asked> {
        std::mem::take(&mut self.state.lock().asked)
    }

    /// How many of the requests since `take` were of this kind.
    pub fn count(&self, ask: Ask) -> usize {
        self.state.lock().asked.iter().filter(|asked| asked.ask == ask).count()
    }

    /// The bytes of files that have been sent since the last call.
    pub fn take_sent_bytes(&self) -> usize {
        std::mem::take(&mut self.state.lock().sent_bytes)
    }
}

impl File {
    fn new(bytes: &[u8]) -> Self {
        let digest = if bytes.len() > LARGEST_IN_GIT {
            hex::encode(sha2::Sha256::digest(bytes))
        } else {
            hex::encode(sha1::Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()))
        };
        Self { bytes: Bytes::copy_from_slice(bytes), digest }
    }

    fn is_in_lfs(&self) -> bool {
        self.bytes.len() > LARGEST_IN_GIT
    }
}

impl Route {
    fn of(path: &str) -> Self {
        let decoded = |parts: &[&str]| percent_decode_str(&parts.join("/")).decode_utf8().unwrap().into_owned();
        let parts: Vec<&str> = path[1..].split('/').collect();
        let (ask, repository, revision, rest) = match &parts[..] {
            ["signed", digest] => (Ask::Signed, &[][..], *digest, &[][..]),
            ["api", "resolve-cache", digest, repository @ ..] => (Ask::Blob, repository, *digest, &[][..]),
            ["api", _, _, _, "revision", revision] => (Ask::Revision, &parts[1..4], *revision, &[][..]),
            ["api", _, _, _, "tree", revision, rest @ ..] => (Ask::Tree, &parts[1..4], *revision, rest),
            ["datasets" | "spaces", _, _, "resolve", revision, rest @ ..] => {
                (Ask::Resolve, &parts[..3], *revision, rest)
            }
            [_, _, "resolve", revision, rest @ ..] => (Ask::Resolve, &parts[..2], *revision, rest),
            _ => panic!("the Hub has no {path}"),
        };
        let repository = decoded(repository).trim_start_matches("models/").to_owned();
        Self { ask, repository, revision: decoded(&[revision]), path: decoded(rest) }
    }
}

async fn answer(state: Arc<Mutex<State>>, request: Request<Bytes>, is_at_second_host: bool) -> Response<Body> {
    let route = Route::of(request.uri().path());
    let authorization = header(&request, "authorization").map(str::to_owned);
    let asked = Asked { ask: route.ask, target: request.uri().to_string(), is_at_second_host, authorization };
    let fault = state.lock().record(asked.clone());
    match fault {
        // Like a careless gateway, it quotes the request.
        Some(HubFault::Status(status)) => return refusal(status, "", &format!("cannot serve {asked:?}")),
        Some(HubFault::RateLimit(seconds)) => {
            let response = Response::builder().status(429).header("ratelimit", format!("\"api\";r=0;t={seconds}"));
            return response.body(Body::empty()).unwrap();
        }
        Some(HubFault::Delay(time)) => tokio::time::sleep(time).await,
        _ => {}
    }
    state.lock().answer(&request, &route, fault)
}

fn header<'a>(request: &'a Request<Bytes>, name: &str) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap())
}

fn parameter<'a>(request: &'a Request<Bytes>, name: &str) -> Option<&'a str> {
    request.uri().query()?.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

fn refusal(status: u16, code: &str, message: &str) -> Response<Body> {
    let response = Response::builder().status(status).header("x-error-code", code).header("x-error-message", message);
    response.body(json!({ "error": message }).to_string().into()).unwrap()
}

fn redirect(status: u16, target: &str) -> Response<Body> {
    Response::builder().status(status).header("location", target).body("Redirecting".to_owned().into()).unwrap()
}

impl State {
    fn record(&mut self, asked: Asked) -> Option<HubFault> {
        let fault = self.fault.as_mut().and_then(|rule| rule(&asked));
        self.asked.push(asked);
        fault
    }

    fn answer(&mut self, request: &Request<Bytes>, route: &Route, fault: Option<HubFault>) -> Response<Body> {
        if route.ask == Ask::Signed {
            if parameter(request, "Signature") != Some(&format!("secret{}", self.signing_key)) {
                return refusal(403, "", &format!("{} has expired", request.uri()));
            }
            return self.send_file(request, &route.revision, fault);
        }
        let token = header(request, "authorization");
        if token.is_some_and(|token| token != format!("Bearer {HUB_TOKEN}")) {
            return refusal(401, "", "Invalid credentials in Authorization header");
        }
        if let Some(name) = self.renames.get(&route.repository) {
            return redirect(307, &request.uri().to_string().replacen(&route.repository, name, 1));
        }
        let is_visible = |repository: &&Repository| repository.visibility != Visibility::Private || token.is_some();
        let Some(repository) = self.repositories.get(&route.repository).filter(is_visible) else {
            return match token {
                Some(_) => refusal(404, "RepoNotFound", "Repository not found"),
                None => refusal(401, "", "Invalid username or password."),
            };
        };
        let is_gated = repository.visibility == Visibility::Gated;
        if is_gated && token.is_none() && matches!(route.ask, Ask::Resolve | Ask::Blob) {
            return refusal(401, "GatedRepo", "Access to this repository is restricted.");
        }
        if route.ask == Ask::Blob {
            return self.send_file(request, &route.revision, fault);
        }
        let commit = repository.refs.get(&route.revision).unwrap_or(&route.revision);
        let Some(files) = repository.commits.get(commit) else {
            return refusal(404, "RevisionNotFound", "Invalid rev id");
        };
        match (route.ask, files.get(&route.path)) {
            (Ask::Revision, _) => {
                let id = route.repository.trim_start_matches("datasets/").trim_start_matches("spaces/");
                let gated = if is_gated { json!("manual") } else { json!(false) };
                let document =
                    json!({ "id": id, "sha": commit, "gated": gated, "lastModified": "2024-01-02T00:00:00.000Z" });
                Response::new(document.to_string().into())
            }
            (Ask::Tree, _) => self.page_of_tree(request, files, &route.path),
            (_, Some(file)) if file.is_in_lfs() => redirect(
                302,
                &format!("{}/signed/{}?Signature=secret{}", self.second_host, file.digest, self.signing_key),
            ),
            (_, Some(file)) => redirect(307, &format!("/api/resolve-cache/{}/{}", file.digest, route.repository)),
            (_, None) => refusal(404, "EntryNotFound", "Entry not found"),
        }
    }

    /// Folders come first, and so the pages are not in the order of their keys.
    fn page_of_tree(&self, request: &Request<Bytes>, files: &Files, folder: &str) -> Response<Body> {
        let prefix = if folder.is_empty() { String::new() } else { format!("{folder}/") };
        let is_recursive = parameter(request, "recursive") == Some("true");
        let is_listed = |path: &str| path.strip_prefix(&prefix).is_some_and(|rest| is_recursive || !rest.contains('/'));
        let folders_above = files.keys().flat_map(|path| path.match_indices('/').map(|(slash, _)| &path[..slash]));
        let folders: BTreeSet<&str> = folders_above.filter(|path| is_listed(path)).collect();
        let mut entries: Vec<Value> = Vec::new();
        for path in folders {
            entries.push(json!({ "type": "directory", "path": path, "oid": "0".repeat(40), "size": 0 }));
        }
        for (path, file) in files.iter().rev().filter(|(path, _)| is_listed(path)) {
            let size = file.bytes.len();
            let mut entry = json!({ "type": "file", "path": path, "oid": file.digest, "size": size });
            if file.is_in_lfs() {
                entry["oid"] = "1".repeat(40).into();
                entry["lfs"] = json!({ "oid": file.digest, "size": size, "pointerSize": 130 });
            }
            entries.push(entry);
        }
        if entries.is_empty() && !folder.is_empty() {
            return refusal(404, "EntryNotFound", "Entry not found");
        }
        let start: usize = parameter(request, "cursor").map_or(0, |cursor| cursor.parse().unwrap());
        let end = entries.len().min(start + self.page_size);
        let mut response = Response::builder();
        if end < entries.len() {
            let next = format!("{}{}?recursive={is_recursive}&cursor={end}", self.link_host, request.uri().path());
            response = response.header("link", format!("<{next}>; rel=\"next\""));
        }
        response.body(json!(entries[start..end]).to_string().into()).unwrap()
    }

    fn send_file(&mut self, request: &Request<Bytes>, digest: &str, fault: Option<HubFault>) -> Response<Body> {
        let mut bytes = self.by_digest[digest].clone();
        let size = bytes.len();
        if matches!(fault, Some(HubFault::Corrupt)) {
            let mut wrong = bytes.to_vec();
            wrong[size / 2] ^= 1;
            bytes = wrong.into();
        }
        let mut response = Response::builder().header("etag", format!("\"{}\"", self.asked.len()));
        let range = header(request, "range").and_then(|range| range.strip_prefix("bytes=")?.split_once('-'));
        if let Some((first, last)) = range.filter(|_| !matches!(fault, Some(HubFault::IgnoreRange))) {
            let mut first: usize = first.parse().unwrap();
            let mut last: usize = last.parse().unwrap();
            match fault {
                Some(HubFault::ShiftRange) => first += 1,
                Some(HubFault::HalveRange) => last = first.midpoint(last).max(last.min(first + 100_000)),
                _ => {}
            }
            response = response.status(206).header("content-range", format!("bytes {first}-{last}/{size}"));
            bytes = bytes.slice(first..=last);
        }
        if request.method() == Method::GET {
            self.sent_bytes += bytes.len();
        }
        response.body(bytes.into()).unwrap()
    }
}
