//! The layout of `--help`. The texts and the examples are beside the arguments.

use std::fmt::Write;

use clap::builder::{StyledStr, Styles};
use clap::{Arg, Command, CommandFactory};

use super::args::Cli;

/// Commands that `tierfs --help` lists under one heading.
struct CommandGroup {
    heading: &'static str,
    commands: &'static [&'static str],
}

const COMMAND_GROUPS: [CommandGroup; 8] = [
    CommandGroup { heading: "Mounting", commands: &["mount", "unmount", "reload", "restart", "doctor"] },
    CommandGroup { heading: "Caching", commands: &["warm", "pin", "unpin", "evict", "refresh", "jobs"] },
    CommandGroup { heading: "Uploads", commands: &["sync", "uploads"] },
    CommandGroup { heading: "Datasets", commands: &["verify", "snapshot", "export", "ledger", "report"] },
    CommandGroup { heading: "Monitoring", commands: &["status", "top", "profile"] },
    CommandGroup { heading: "Cache groups", commands: &["serve", "secret", "release"] },
    CommandGroup { heading: "Planning", commands: &["size", "bench"] },
    CommandGroup { heading: "Installing", commands: &["completions", "manpages"] },
];

/// The whole command line, for parsing and for generating manual pages and completions.
pub fn command() -> Command {
    let command = with_full_stops(Cli::command());
    // clap has one heading for all subcommands, so the template lists them itself.
    let template = format!(
        "{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n{}{}\n{{options}}{{after-help}}",
        list_commands(&command),
        heading("Options")
    );
    command.help_template(template)
}

/// The section that ends a command's help. In `text`, a line that starts with `#` explains the next one.
pub fn examples(text: &str) -> String {
    let mut section = heading("Examples");
    for line in text.lines() {
        section += &format!("\n  {}", line.trim());
    }
    section
}

fn heading(text: &str) -> String {
    let style = *Styles::default().get_header();
    format!("{style}{text}:{style:#}")
}

fn list_commands(root: &Command) -> String {
    let style = root.get_styles().get_literal();
    let width = root.get_subcommands().map(|command| command.get_name().len()).max().unwrap_or(0);
    let mut list = String::new();
    for group in &COMMAND_GROUPS {
        let _ = writeln!(list, "{}", heading(group.heading));
        for command in group.commands.iter().filter_map(|name| root.find_subcommand(name)) {
            let about = command.get_about().cloned().unwrap_or_default();
            let _ = write!(list, "  {style}{:<width$}{style:#}  {about}", command.get_name());
            let aliases: Vec<&str> = command.get_visible_aliases().collect();
            if !aliases.is_empty() {
                let _ = write!(list, " [aliases: {}]", aliases.join(", "));
            }
            list.push('\n');
        }
        list.push('\n');
    }
    list
}

/// clap drops the last full stop of a doc comment, which looks wrong after a text of several sentences.
fn with_full_stops(mut command: Command) -> Command {
    if let Some(about) = command.get_about().map(with_full_stop) {
        command = command.about(about);
    }
    let restore = |arg: Arg| match arg.get_help().map(with_full_stop) {
        Some(help) => arg.help(help),
        None => arg,
    };
    command.mut_args(restore).mut_subcommands(with_full_stops)
}

/// A text that ends with a note in brackets, such as its default, stays as it is.
fn with_full_stop(text: &StyledStr) -> String {
    let text = text.to_string();
    if text.ends_with(['.', ']']) { text } else { text + "." }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every command below `parent`, each with the words that call it.
    fn commands_below(parent: &Command, called_as: &str) -> Vec<(String, Command)> {
        let mut found = Vec::new();
        for command in parent.get_subcommands() {
            let called_as = format!("{called_as} {}", command.get_name());
            found.extend(commands_below(command, &called_as));
            found.push((called_as, command.clone()));
        }
        found
    }

    fn every_command() -> Vec<(String, Command)> {
        let mut found = commands_below(&command(), "tierfs");
        found.push(("tierfs".into(), command()));
        found
    }

    fn is_sentence(text: Option<&StyledStr>) -> bool {
        let text = text.map(ToString::to_string).unwrap_or_default();
        let before_note = text.split(" [").next().unwrap_or_default();
        before_note.starts_with(char::is_uppercase) && before_note.ends_with('.') && before_note.contains(' ')
    }

    #[test]
    fn the_help_lists_every_command_once_under_a_heading() {
        let mut root = command();
        let mut names: Vec<String> = root.get_subcommands().map(|command| command.get_name().to_owned()).collect();
        let mut grouped: Vec<&str> = COMMAND_GROUPS.iter().flat_map(|group| group.commands).copied().collect();
        names.sort();
        grouped.sort();
        assert_eq!(names, grouped);
        let help = root.render_help().to_string();
        assert!(help.contains("\nMounting:\n  mount "), "{help}");
        for name in names {
            assert!(help.contains(&format!("\n  {name} ")), "{name} is not in {help}");
        }
    }

    #[test]
    fn every_command_and_argument_is_explained() {
        for (called_as, command) in every_command() {
            assert!(is_sentence(command.get_about()), "{called_as}");
            for arg in command.get_arguments() {
                assert!(is_sentence(arg.get_help()), "{called_as}: {}", arg.get_id());
            }
        }
    }

    #[test]
    fn every_command_has_an_example_and_every_example_parses() {
        for (called_as, subcommand) in every_command() {
            let after_help = subcommand.get_after_help().map(ToString::to_string).unwrap_or_default();
            let examples = after_help.lines().filter_map(|line| line.strip_prefix("  tierfs "));
            let mut has_own_example = false;
            for example in examples {
                let before_redirection = example.split(" > ").next().unwrap();
                let arguments = before_redirection.split(' ').map(|argument| argument.trim_matches('\''));
                let parsed = command().try_get_matches_from(["tierfs"].into_iter().chain(arguments));
                let mut matches = &parsed.unwrap_or_else(|error| panic!("tierfs {example}: {error}"));
                let mut calls = "tierfs".to_owned();
                while let Some((name, inner)) = matches.subcommand() {
                    calls += &format!(" {name}");
                    matches = inner;
                }
                has_own_example |= calls.starts_with(&called_as);
            }
            assert!(has_own_example, "{called_as} has no example");
        }
    }
}
