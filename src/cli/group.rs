//! `streamflow group`: consumer groups, through the REST API.

use anyhow::Context;
use clap::builder::NonEmptyStringValueParser;
use serde::Deserialize;
use serde_json::json;
use ureq::http::Method;

use super::consume::parse_place;
use super::http::{Api, UNEXPECTED_REPLY};
use super::print_line;
use crate::client::Seek;

const GROUPS: &str = "consumer-groups";

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    api: Api,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Print the id of every group
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Show a group's members, offsets and lag
    Describe {
        /// The group's id
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        group: String,
        /// Print the REST API's JSON
        #[arg(long)]
        json: bool,
    },
    /// Move the offsets of a group that has no members
    Reset {
        /// The group's id. With --topic, a missing group is created
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        group: String,
        /// Where to: start (or earliest), end (or latest), an offset, or an RFC 3339 time
        #[arg(long, value_name = "PLACE", value_parser = parse_place)]
        to: Seek,
        /// Move the offsets in this topic [default: every offset that the group has]
        #[arg(short, long)]
        topic: Option<String>,
        /// Move only these of the topic's partitions, such as 0,2
        #[arg(short, long, value_name = "N", value_delimiter = ',', requires = "topic")]
        partition: Option<Vec<u32>>,
    },
    /// Delete a group that has no members, with its offsets
    Delete {
        /// The group's id
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        group: String,
    },
}

pub(super) fn run(Args { action, api }: Args) -> anyhow::Result<()> {
    match action {
        Action::List { json: true } => api.print_names(GROUPS, true),
        Action::List { json: false } => {
            let reply = api.call(Method::GET, &[GROUPS], None)?;
            let ids = Vec::<String>::deserialize(reply).context(UNEXPECTED_REPLY)?;
            // Kafka's clients can choose ids that a terminal would act on.
            ids.iter().try_for_each(|id| match id.contains(char::is_control) {
                true => print_line(format_args!("{id:?}")),
                false => print_line(id),
            })
        }
        Action::Describe { group, json } => {
            let reply = api.call(Method::GET, &[GROUPS, &group], None)?;
            if json {
                return print_line(format_args!("{reply:#}"));
            }
            Group::deserialize(reply).context(UNEXPECTED_REPLY)?.print()
        }
        Action::Reset { group, to, topic, partition } => {
            let to = match to {
                Seek::Start => json!("earliest"),
                Seek::End => json!("latest"),
                Seek::Offset(offset) => json!({"offset": offset}),
                Seek::TimeMs(time_ms) => json!({"timestamp": time_ms}),
            };
            let body = json!({"to": to, "topic": topic, "partitions": partition});
            let reply = api.call(Method::POST, &[GROUPS, &group, "reset"], Some(body))?;
            let moved = Vec::<Position>::deserialize(reply).context(UNEXPECTED_REPLY)?;
            let width = topic_width(moved.iter());
            print_line(Position::heading(width))?;
            moved.iter().try_for_each(|position| print_line(position.cells(width)))
        }
        Action::Delete { group } => {
            api.call(Method::DELETE, &[GROUPS, &group], None)?;
            print_line(format_args!("Deleted group {group}."))
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Group {
    group_id: String,
    state: String,
    generation_id: i32,
    members: Vec<String>,
    lag: i64,
    offsets: Vec<Progress>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Progress {
    #[serde(flatten)]
    position: Position,
    end_offset: i64,
    lag: i64,
    member: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Position {
    topic: String,
    partition: u32,
    committed_offset: Option<i64>,
}

impl Group {
    fn print(&self) -> anyhow::Result<()> {
        let mut lines = vec![
            format!("Group:      {}", self.group_id),
            format!("State:      {}", self.state),
            format!("Generation: {}", self.generation_id),
            format!("Lag:        {}", self.lag),
        ];
        lines.extend(self.members.iter().map(|member| format!("Member:     {member}")));
        let width = topic_width(self.offsets.iter().map(|progress| &progress.position));
        lines.push(format!("\n{}           END           LAG  MEMBER", Position::heading(width)));
        for Progress { position, end_offset, lag, member } in &self.offsets {
            let (position, member) = (position.cells(width), member.as_deref().unwrap_or("-"));
            lines.push(format!("{position}  {end_offset:>12}  {lag:>12}  {member}"));
        }
        print_line(lines.join("\n"))
    }
}

impl Position {
    fn heading(topic_width: usize) -> String {
        format!("{:topic_width$}  PARTITION     COMMITTED", "TOPIC")
    }

    fn cells(&self, topic_width: usize) -> String {
        let committed = self.committed_offset.map_or("-".to_owned(), |offset| offset.to_string());
        format!("{:topic_width$}  {:>9}  {committed:>12}", self.topic, self.partition)
    }
}

fn topic_width<'a>(positions: impl Iterator<Item = &'a Position>) -> usize {
    positions.map(|position| position.topic.len()).fold("TOPIC".len(), usize::max)
}
