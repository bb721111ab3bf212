//! The released interface, which is only ever added to. Each test gathers one part of it from the real program, and
//! compares that with a list in `tests/interface`. A line that has been released is never changed or removed.
//!
//! Every store shows the same interface, so the mounts here use the embedded one. They also keep off passthrough, and
//! each state is waited for before it is recorded, so that the same items are gathered on every machine.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;

use parking_lot::Mutex;
use serde_json::Value;

use crate::support::*;

const LISTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/interface");

fn read_list(list: &str) -> BTreeSet<String> {
    let text = fs::read_to_string(format!("{LISTS}/{list}")).unwrap();
    assert!(text.lines().is_sorted_by(|a, b| a < b), "sort tests/interface/{list} with `LC_ALL=C sort -u`");
    text.lines().map(str::to_owned).collect()
}

/// What the program has, as lines of the form `name: type`. A name with several types has a line for each.
#[derive(Default)]
struct Items(BTreeSet<String>);

impl Items {
    fn add(&mut self, name: &str, kind: &str) {
        self.0.insert(format!("{name}: {kind}"));
    }

    fn types_of(&self, name: &str) -> Vec<&str> {
        let prefix = format!("{name}: ");
        self.0.iter().filter_map(|line| line.strip_prefix(&prefix)).collect()
    }

    #[track_caller]
    fn assert_matches(&self, list: &str) {
        let listed = read_list(list);
        let mut problems = Vec::new();
        for line in listed.difference(&self.0) {
            let (name, kind) = line.rsplit_once(": ").expect("each line has the form `name: type`");
            let types = self.types_of(name);
            if types.is_empty() {
                problems.push(format!("MISSING  {line}"));
            } else {
                problems.push(format!("CHANGED  {name}: was {kind}, and is now {}", types.join(" or ")));
            }
        }
        if !problems.is_empty() {
            problems.push("Users depend on these. Bring them back, and leave the list as it is.".into());
        }
        if !self.0.is_subset(&listed) {
            for line in self.0.difference(&listed) {
                problems.push(format!("NEW      {line}"));
            }
            // The longer list keeps every old line, so that copying it cannot hide a loss.
            let longer_list = format!("{}/{list}", env!("CARGO_TARGET_TMPDIR"));
            let text: String = listed.union(&self.0).map(|line| format!("{line}\n")).collect();
            fs::write(&longer_list, text).unwrap();
            problems.push(format!("If the new items are meant, add them with: cp {longer_list} {LISTS}/"));
        }
        assert!(problems.is_empty(), "the program differs from tests/interface/{list}:\n{}", problems.join("\n"));
    }
}

/// A home folder for commands that need no mount.
fn no_mount() -> Mount {
    Mount::with_arguments("")
}

#[test]
fn commands_and_flags_are_as_released() {
    let mut items = commands_and_flags();
    // The completions leave out this second spelling.
    if no_mount().run("mount --sse aes256 --help").code == 0 {
        items.add("tierfs mount --sse=aes256", "choice");
    }
    items.assert_matches("commands.txt");
}

/// Reads the completions for zsh, which are the only ones that tell whether a value is optional or may be repeated.
fn commands_and_flags() -> Items {
    let script = no_mount().run("completions zsh").succeeds().out;
    let mut items = Items::default();
    // The branch that each enclosing `case` is in. The one on `$state` names no command, and stays `None`.
    let mut branches: Vec<Option<&str>> = Vec::new();
    let mut position = 0;
    let mut lines = script.lines().map(str::trim).take_while(|line| !line.starts_with("(( $+functions"));
    while let Some(line) = lines.next() {
        if line.starts_with("case ") {
            branches.push(None);
        } else if line == "esac" {
            branches.pop();
        } else if let Some(name) = line.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')) {
            // The two kinds of `case` alternate, and the one on `$state` comes first.
            if branches.len().is_multiple_of(2) && !name.starts_with('(') {
                *branches.last_mut().unwrap() = Some(name);
            }
        }
        let words: Vec<&str> = ["tierfs"].into_iter().chain(branches.iter().flatten().copied()).collect();
        // `help` repeats the whole tree of commands below itself.
        if words[..words.len() - 1].contains(&"help") {
            continue;
        }
        let command = words.join(" ");
        if line.starts_with("_arguments ") {
            items.add(&command, "command");
            position = 0;
        } else if line.starts_with('\'') {
            let mut spec = line.to_owned();
            while !spec.ends_with("' \\") {
                spec = format!("{spec}\n{}", lines.next().unwrap());
            }
            let argument = Argument::parse(&spec);
            let name = argument.flag.unwrap_or_else(|| {
                position += 1;
                format!("<{position}>")
            });
            items.add(&format!("{command} {name}"), argument.kind);
            for choice in argument.choices {
                items.add(&format!("{command} {name}={choice}"), "choice");
            }
        }
    }
    items
}

struct Argument {
    /// `None` for an argument that goes by its position.
    flag: Option<String>,
    kind: &'static str,
    choices: Vec<String>,
}

impl Argument {
    /// A flag's spec is `'(conflicts)*--flag=[help]:NAME:(choices)' \`, and that of any other argument is
    /// `'*:name -- help:(choices)' \`. A `*` means that it may be repeated, and `::` that the value is optional.
    fn parse(spec: &str) -> Self {
        // With the escapes out of the way, no help text can be taken for syntax.
        const COLON: &str = "\0";
        let spec = spec.replace("\\\\", "").replace("\\]", "").replace("\\:", COLON);
        let mut spec = &spec[1..spec.len() - "' \\".len()];
        if spec.starts_with('(') {
            spec = spec.split_once(')').unwrap().1;
        }
        let is_repeated = spec.starts_with('*');
        spec = spec.trim_start_matches('*');
        let mut flag = None;
        if spec.starts_with('-') {
            flag = Some(spec.split(['[', '=', '+']).next().unwrap().to_owned());
            spec = spec.split_once(']').unwrap().1;
        }
        let kind = match spec {
            "" => "switch",
            _ if is_repeated => "repeated value",
            _ if spec.starts_with("::") => "optional value",
            _ => "value",
        };
        let action = spec.rsplit(':').next().unwrap();
        let choices: Vec<&str> = if let Some(described) = action.strip_prefix("((") {
            // Each choice is on a line of its own, with its help.
            described.lines().map(|line| line.split_once(&format!("{COLON}\"")).unwrap().0).collect()
        } else if let Some(plain) = action.strip_prefix('(') {
            plain.trim_end_matches(')').split(' ').collect()
        } else {
            Vec::new()
        };
        Self { flag, kind, choices: choices.iter().map(|choice| choice.replace(COLON, ":")).collect() }
    }
}

/// The settings of `mount`, as in `cache-size`, each followed by its choices, as in `eviction=lru`.
fn mount_settings() -> Vec<String> {
    let mut settings = vec!["source".to_owned(), "mountpoint".to_owned()];
    for line in commands_and_flags().0 {
        if let Some(flag) = line.strip_prefix("tierfs mount --") {
            settings.push(flag.rsplit_once(": ").unwrap().0.to_owned());
        }
    }
    settings.retain(|setting| setting != "help" && setting != "json");
    settings
}

#[test]
fn variables_are_as_released() {
    // With these the settings are valid, and `mount` fails only later, for want of its mount point.
    let home = no_mount()
        .variable("TIERFS_SOURCE", "source")
        .variable("TIERFS_MOUNTPOINT", "absent/mnt")
        .variable("TIERFS_CACHE_DIR", "cache")
        .variable("TIERFS_GROUP_SECRET_FILE", "secret")
        .variable("TIERFS_LISTEN", free_address());
    home.shell("mkdir source; $TIERFS secret secret").succeeds();
    home.run("mount").exits(1, &["absent/mnt"]);
    // No setting takes this. It is not text, no such file exists, and no folder of tierfs may lie in its source.
    let unusable = OsStr::from_bytes(b"source/\xff");
    let mut settings = mount_settings();
    settings.retain(|setting| !setting.contains('='));
    let items = Mutex::new(Items::default());
    in_parallel(&settings, |setting| {
        let variable = format!("TIERFS_{}", setting.to_uppercase().replace('-', "_"));
        if Ran::of(home.command("mount").env(&variable, unusable), b"").code == 2 {
            items.lock().add(&variable, "mount");
        }
    });
    let mut items = items.into_inner();
    // These two take their variables as `mount` does, so one stands for all.
    for command in ["serve", "doctor"] {
        if Ran::of(home.command(command).env("TIERFS_MEMORY", "no size"), b"").err.contains("no size") {
            items.add("TIERFS_MEMORY", command);
        }
    }
    items.assert_matches("variables.txt");
}

/// The program cannot list its keys, so the list has an example of each form that a key takes, and each is tried.
/// `rules.priority = 1` stands for `priority = 1` in a `[[rules]]` table.
#[test]
fn config_keys_are_as_released() {
    let home = no_mount();
    let error_in = |text: &str| {
        let file = tempfile::NamedTempFile::new_in(home.file("")).unwrap();
        fs::write(&file, text).unwrap();
        Ran::of(home.command("mount --config").arg(file.path()), b"").exits(2, &[]).err
    };
    let listed = read_list("config.txt");
    let key_of = |line: &str| line.split_once(" = ").expect("each line has the form `key = example`").0.to_owned();
    let problems = Mutex::new(Vec::new());
    in_parallel(&Vec::from_iter(&listed), |line| {
        let text =
            if key_of(line).contains('.') { format!("[[{}", line.replacen('.', "]]\n", 1)) } else { line.to_string() };
        // The file is read up to its first error. If that is this last key, the example was accepted.
        let error = error_in(&format!("{text}\nzzz-last = 0\n"));
        if !error.contains("zzz-last") {
            problems.lock().push(format!("REFUSED  {line}: {}", error.trim()));
        }
    });
    let mut problems = problems.into_inner();

    let keys: BTreeSet<String> = listed.iter().map(|line| key_of(line)).collect();
    for setting in mount_settings() {
        let is_listed = match setting.split_once('=') {
            Some((key, choice @ ("true" | "false"))) => listed.contains(&format!("{key} = {choice}")),
            Some((key, choice)) => listed.contains(&format!("{key} = \"{choice}\"")),
            None => setting == "config" || keys.contains(&setting),
        };
        if !is_listed {
            problems.push(format!("NEW      {setting}: add a line `key = example` for it"));
        }
    }
    let manual = include_str!("../../docs/configuration.md");
    let mut tables: BTreeSet<&str> = keys.iter().filter_map(|key| Some(key.split_once('.')?.0)).collect();
    tables.extend(manual.lines().filter_map(|line| line.strip_prefix("| `[[")?.split("]]").next()));
    for table in tables {
        let count = keys.iter().filter(|key| key.starts_with(&format!("{table}."))).count();
        // Given a list in place of a table, the parser says how many keys the table has.
        let error = error_in(&format!("{table} = [[]]"));
        if !error.contains(&format!(" with {count} element")) {
            let advice = format!("add a line `{table}.key = example` for each new one");
            problems.push(format!(
                "NEW      [[{table}]] has other keys than the {count} listed: {advice} ({})",
                error.trim()
            ));
        }
    }
    assert!(problems.is_empty(), "the program differs from tests/interface/config.txt:\n{}", problems.join("\n"));
}

fn daemon_path_mount(s3: &S3) -> Mount {
    Mount::of(s3).path_is(DataPath::Daemon)
}

#[test]
fn csv_columns_are_as_released() {
    let s3 = S3::embedded();
    let table = daemon_path_mount(&s3).started().run("ledger mnt --csv").succeeds().out;
    let mut items = Items::default();
    for (index, column) in table.lines().next().unwrap().split(',').enumerate() {
        items.add(&format!("ledger {column}"), &format!("column {}", index + 1));
    }
    items.assert_matches("csv.txt");
}

#[test]
fn metrics_are_as_released() {
    let s3 = S3::embedded();
    s3.put("file", "bytes");
    let address = free_address();
    let flags = format!("--metrics {address} --warm-tier-dir warm --warm-tier-size 10MiB");
    let mount = Cluster::new(&s3, 1).node(0).path_is(DataPath::Daemon).flags(&flags).started();
    // The hit ratio and the times of requests appear with the first of them. A request is timed after its answer.
    mount.read("file");
    let mut page = String::new();
    eventually("a request from the kernel has been timed", || {
        page = mount.shell(&format!("curl -sS http://{address}/metrics")).succeeds().out;
        page.contains("_count{")
    });

    let mut items = Items::default();
    let mut metric = "";
    for line in page.lines() {
        if let Some(declaration) = line.strip_prefix("# TYPE ") {
            let (name, kind) = declaration.split_once(' ').unwrap();
            items.add(name, kind);
            metric = name;
        } else if !line.starts_with('#')
            && let Some((_, labels)) = line.split_once('{')
        {
            for pair in labels.rsplit_once('}').unwrap().0.split(',') {
                let label = pair.split_once('=').unwrap().0;
                items.add(&format!("{metric}{{{label}}}"), "label");
                // The values of these are data, and not names.
                if !["le", "source", "version"].contains(&label) {
                    items.add(&format!("{metric}{{{pair}}}"), "series");
                }
            }
        }
    }
    items.assert_matches("metrics.txt");
}

/// Fields whose values are words from a fixed set, which scripts compare with.
const ENUM_FIELDS: [&str; 8] = ["action", "health", "kind", "mode", "outcome", "state", "tier", "workload"];

/// The fields of each command's JSON, by their paths as `jq` spells them.
#[derive(Default)]
struct JsonFields(Items);

impl JsonFields {
    /// Records what `line` prints, under the name `command`, whether it succeeds or not.
    #[track_caller]
    fn run(&mut self, mount: &Mount, command: &str, line: &str) -> Value {
        let report = json_of(mount, line);
        self.record(command, &report);
        report
    }

    fn record(&mut self, command: &str, report: &Value) {
        self.record_at(command, if report.is_array() { "." } else { "" }, report);
    }

    fn record_at(&mut self, command: &str, path: &str, value: &Value) {
        let kind = match value {
            // Whether these are known depends on the filesystem, and on how far a job has got.
            Value::Null if path.ends_with(".available_inodes") || path.ends_with(".max_files") => "integer",
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(number) if number.is_f64() => "float",
            Value::Number(_) => "integer",
            Value::String(_) => "string",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        };
        self.0.add(&format!("{command} {}", if path.is_empty() { "." } else { path }), kind);
        match value {
            Value::Array(elements) => {
                for element in elements {
                    self.record_at(command, &format!("{path}[]"), element);
                }
            }
            Value::Object(fields) => {
                for (name, field) in fields {
                    self.record_at(command, &format!("{path}.{name}"), field);
                }
            }
            // Whether a job is still listing or already running depends on the moment.
            Value::String(word) if word == "listing" || word == "running" => {}
            Value::String(word) if ENUM_FIELDS.contains(&path.rsplit('.').next().unwrap()) => {
                self.0.add(&format!("{command} {path}={word}"), "choice");
            }
            _ => {}
        }
    }
}

#[track_caller]
fn json_of(mount: &Mount, line: &str) -> Value {
    let ran = mount.run(&format!("--json {line}"));
    serde_json::from_str(&ran.out).unwrap_or_else(|_| panic!("`tierfs {line}` gave no JSON:\n{}{}", ran.out, ran.err))
}

/// Runs `line` until its report shows the state that `holds` looks for, and returns that report.
#[track_caller]
fn json_once(mount: &Mount, line: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    let mut report = Value::Null;
    eventually(what, || {
        report = json_of(mount, line);
        holds(&report)
    });
    report
}

fn elements(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}

/// A field that can be null has to be seen both null and set. A new one may need a new state in one of these.
#[test]
fn json_fields_are_as_released() {
    let scenarios = [
        with_jobs,
        with_stuck_uploads,
        with_a_group,
        with_a_busy_mount,
        with_no_mount,
        with_a_hub,
        with_a_reload,
        with_another_user,
    ];
    let items = Mutex::new(Items::default());
    in_parallel(&scenarios, |scenario| {
        let mut fields = JsonFields::default();
        scenario(&mut fields);
        items.lock().0.append(&mut fields.0.0);
    });
    items.into_inner().assert_matches("json.txt");
}

fn with_another_user(fields: &mut JsonFields) {
    let s3 = S3::embedded();
    s3.put("set/file", "bytes");
    let mount = daemon_path_mount(&s3).flags("--allow-other --dir-mode 777 --scratch *.tmp").started();
    mount.shell_as_another_user("./tierfs pin mnt/set; TIERFS_JOB=training sh -c 'echo x >mnt/draft.tmp'").succeeds();
    fields.run(&mount, "status", "status mnt");
    fields.run(&mount, "jobs", "jobs mnt");
    fields.run(&mount, "uploads", "uploads mnt");
}

fn with_a_reload(fields: &mut JsonFields) {
    let s3 = S3::embedded();
    let source = |name, prefix| format!("[[sources]]\nname = '{name}'\nurl = 's3://{}/{prefix}'\n", s3.bucket);
    let keys = |key| format!("[default]\naws_access_key_id = {key}\naws_secret_access_key = {SECRET_KEY}\n");
    let mount = Mount::with_arguments(&format!("mnt --endpoint-url {} --profile default", s3.url));
    let mount = mount.variable("AWS_SHARED_CREDENTIALS_FILE", "keys").variable("TIERFS_CACHE_DIR", "cache");
    fs::write(mount.file("keys"), keys(ACCESS_KEY)).unwrap();
    let before = [source("kept", "a"), source("replaced", "b"), source("removed", "c")].concat();
    let mount = mount.path_is(DataPath::Daemon).configured(&before).started();

    s3.contents().secrets.insert("rotated".into(), SECRET_KEY.into());
    fs::write(mount.file("keys"), keys("rotated")).unwrap();
    let after = [source("kept", "a"), source("replaced", "d"), source("added", "e")].concat();
    fs::write(mount.file("config.toml"), format!("cache-size = '1GiB'\nfsync = 'local'\nprofile = 'lab'\n{after}"))
        .unwrap();
    fields.run(&mount, "reload", "reload mnt");
    fields.run(&mount, "restart", "restart mnt");
    fs::remove_file(mount.file("config.toml")).unwrap();
    fields.run(&mount, "restart", "restart mnt");
}

fn with_a_hub(fields: &mut JsonFields) {
    let hub = Hub::new();
    hub.commit("lab/model", "main", &[("file", b"bytes")]);
    fields.run(&hub.mount("lab/model").path_is(DataPath::Daemon).started(), "status", "status mnt");
}

fn with_jobs(fields: &mut JsonFields) {
    let s3 = S3::embedded();
    for key in ["set/changed", "set/removed", "slow/file"] {
        s3.put(key, "bytes");
    }
    s3.put("huge/file", vec![0; 12 * MIB]);
    let mount = daemon_path_mount(&s3).flags("--cache-size 10MiB").started();
    fs::write(mount.file("list"), "absent\nfile\n").unwrap();

    // A job that waits for the store.
    s3.fail(|seen| (seen.verb == Verb::Get).then_some(Fault::Hold));
    let id = json_of(&mount, "warm mnt/slow --from-file list --background --job training")["id"].clone();
    let status = json_once(&mount, "status mnt", "a running job has a problem", |status| {
        !elements(&status["running_jobs"][0]["missing"]).is_empty()
    });
    fields.record("status", &status);
    fields.run(&mount, "jobs cancel", &format!("jobs mnt cancel {id}"));
    let id = fields.run(&mount, "warm --background", "warm mnt/slow --background")["id"].clone();
    s3.heal();
    fields.run(&mount, "jobs wait", &format!("jobs mnt wait {id}"));

    // Jobs of each kind that succeed.
    fields.run(&mount, "warm --dry-run", "warm mnt/set --dry-run");
    fields.run(&mount, "warm --metadata-only", "warm mnt/set --metadata-only");
    fields.run(&mount, "warm", "warm mnt/set");
    fields.run(&mount, "warm --check", "warm mnt/set --check");
    fields.run(&mount, "pin", "pin mnt/set");
    fields.run(&mount, "unpin", "unpin mnt/set");
    fields.run(&mount, "verify", "verify mnt/set");
    fields.run(&mount, "snapshot", "snapshot mnt/set -o before");
    fields.run(&mount, "export", "export mnt/set exported");
    fields.run(&mount, "status", "status mnt");
    fields.run(&mount, "export --release", "export --release exported");
    mount.run("pin --native mnt/set").succeeds();
    fields.run(&mount, "status", "status mnt");
    mount.run("unpin mnt/set").succeeds();
    fields.run(&mount, "warm --follow", "warm mnt/slow --follow --from-file list");

    // Jobs that fail, in part or as a whole.
    let named = mount.shell("TIERFS_JOB=training $TIERFS warm mnt/slow --from-file list --json").json();
    assert_eq!(named["job"], "training", "commands take the job's name from TIERFS_JOB");
    fields.record("warm", &named);
    fields.run(&mount, "warm", "warm mnt/huge");
    fields.run(&mount, "pin", "pin mnt/huge --job training");
    fields.run(&mount, "warm --check", "warm mnt/huge --check");
    fields.run(&mount, "export", "export mnt/huge too-large --job training");
    let of_snapshot =
        daemon_path_mount(&s3).flags("--snapshot").flags(mount.file("before").to_str().unwrap()).started();
    fields.run(&of_snapshot, "status", "status mnt");
    s3.put("set/added", "bytes");
    s3.put("set/changed", "other bytes");
    s3.delete("set/removed");
    fields.run(&mount, "refresh", "refresh mnt/set");
    fields.run(&mount, "verify", "verify mnt/set --snapshot before --job training");
    fields.run(&mount, "snapshot", "snapshot mnt/set -o after --job training");
    fields.run(&mount, "snapshot diff", "snapshot diff before after");
    fields.run(&mount, "jobs", "jobs mnt");

    mount.run("warm mnt/set").succeeds();
    fields.run(&mount, "evict", "evict mnt/set");
    mount.write("written", "bytes");
    mount.sync();
    // A transfer may get its line a moment after its command has ended.
    let ledger = json_once(&mount, "ledger mnt", "the ledger has six kinds of transfer", |ledger| {
        let kinds: BTreeSet<_> = elements(ledger).iter().map(|transfer| transfer["kind"].as_str()).collect();
        kinds.len() >= 6
    });
    fields.record("ledger", &ledger);
}

fn with_stuck_uploads(fields: &mut JsonFields) {
    let s3 = S3::embedded();
    for key in ["refused/deleted", "refused/renamed"] {
        s3.put(key, "bytes");
    }
    let mount = daemon_path_mount(&s3).flags("--scratch scratch").started();
    s3.hold_writes();
    mount.write("conflict", "ours");
    s3.put("conflict", "theirs");
    s3.fail(|seen| (seen.writes() && seen.key != "conflict").then_some(Fault::Error(403, "AccessDenied")));
    mount.write("checkpoint/shard", "bytes");
    mount.write("checkpoint/_SUCCESS", "");
    mount.write("scratch", "bytes");
    mount.shell("rm mnt/refused/deleted; mv mnt/refused/renamed mnt/refused/copy; mkdir mnt/folder").succeeds();
    let mut open = File::create(mount.path("open")).unwrap();
    open.write_all(b"bytes").unwrap();
    let settle = || {
        for path in ["conflict", "checkpoint/shard", "refused/copy", "folder"] {
            eventually(&format!("{path} is stuck"), || mount.upload(path)["reason"].is_string());
        }
        eventually("the marker waits", || mount.upload("checkpoint/_SUCCESS")["waiting_for"].is_string());
    };
    settle();
    fields.run(&mount, "uploads", "uploads mnt");
    fields.run(&mount, "status", "status mnt");
    fields.run(&mount, "sync", "sync mnt");
    fields.run(&mount, "uploads save", "uploads mnt/conflict save saved");
    fields.run(&mount, "uploads retry", "uploads mnt/folder retry");
    settle();
    fields.run(&mount, "uploads discard", "uploads mnt/conflict discard");
    fields.run(&mount, "unmount", "unmount mnt --force");
}

fn with_a_group(fields: &mut JsonFields) {
    let s3 = S3::embedded();
    s3.put("file", "bytes");
    let cluster = Cluster::new(&s3, 2);
    let node = cluster.node(0).path_is(DataPath::Daemon).started();
    // Nodes that differ in this warn of each other.
    let mut peer = cluster.node(1).path_is(DataPath::Daemon).flags("--replicas 2").started();
    wait_until_all_are_up([&node, &peer]);
    let status = json_once(&node, "status mnt --group", "the peer has been timed", |status| {
        elements(&status["nodes"]).iter().any(|node| node["latency_micros"].is_u64() && node["report"].is_object())
    });
    fields.record("status --group", &status);
    fields.run(&node, "status", "status mnt");
    // A node has a hit rate once a file has been opened.
    node.read("file");
    fields.run(&node, "warm --group", "warm mnt --group");
    peer.kill();
    let status = json_once(&node, "status mnt --group", "the peer is missed", |status| {
        elements(&status["nodes"]).iter().any(|node| node["health"] == "unreachable" && node["reason"].is_string())
    });
    fields.record("status --group", &status);
    fields.run(&node, "release", &format!("release mnt {}", cluster.addresses[1]));
}

const DATASETS: &str = r#"
[[datasets]]
path = "set"
owner = "vision"
purpose = "training"
retention = "1d"

[[datasets]]
path = "absent"
"#;

fn with_a_busy_mount(fields: &mut JsonFields) {
    let s3 = S3::embedded();
    s3.put("set/file", "bytes");
    let mount =
        daemon_path_mount(&s3).flags("--warm-tier-dir warm --warm-tier-size 10MiB").configured(DATASETS).started();
    fields.run(&mount, "status", "status mnt");
    fields.run(&mount, "doctor", "doctor mnt");
    fields.run(&mount, "doctor", "doctor mnt --write");
    fields.run(&mount, "top", "top mnt --interval 100ms");
    mount.shell("TIERFS_JOB=training cat mnt/set/file").succeeds();
    fields.run(&mount, "report", "report mnt");

    let busy_top = std::thread::scope(|scope| {
        let top = scope.spawn(|| {
            json_once(&mount, "top mnt --interval 100ms", "top sees a read", |top| {
                !elements(&top["busiest"]).is_empty() && !top["per_second"]["hit_ratio"].is_null()
            })
        });
        eventually("top ends", || {
            mount.read("set/file");
            top.is_finished()
        });
        top.join().unwrap()
    });
    fields.record("top", &busy_top);

    let job =
        "cd mnt; ls; cat set/file; stat --cached=never set/file; echo bytes >new; sync new; rm new; ls absent || :";
    fs::write(mount.file("job"), job).unwrap();
    let profile = json_once(&mount, "profile mnt -- sh job", "all nine kinds of request are seen", |profile| {
        profile["requests"].as_object().is_some_and(|requests| requests.len() >= 9)
    });
    fields.record("profile", &profile);
}

fn with_no_mount(fields: &mut JsonFields) {
    let home = no_mount();
    let job = "--gpus 16 --batch 8 --sample-size 1MB --step-time 1s --dataset-size 1TB --parameters 7B";
    fields.run(&home, "size", &format!("size {job}"));
    let bench = "bench . --scale 0.002 --size 12MiB --checkpoint-size 1MiB --trial-time 10ms --max-accelerators 1";
    fields.run(&home, "bench", &format!("{bench} --workload unet3d"));
    fields.run(&home, "bench", &format!("{bench} --workload checkpoint --max-durable 0s"));
}
