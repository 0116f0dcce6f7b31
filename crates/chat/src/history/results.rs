//! Matches the results of tools with their calls. Most templates print no ids, so only its place tells a model which
//! call a result answers.

use std::collections::{HashMap, HashSet, VecDeque};

use super::label;
use crate::{Call, Message, Role};

/// Stands for the result of a call that has none, where a later call of the same turn has one.
const NO_RESULT: &str = "[no result]";
/// Of a name that is taken from an earlier call, which any number of results may refer to.
const MAX_NAME_BYTES: usize = 256;

/// What can tie a result to a call.
#[derive(Clone, Copy)]
enum Tie {
    Id,
    Name,
    Place,
}

/// Puts the results that follow each turn of calls in the order of those calls. A result that answers none of them
/// comes after the others. A tool's name is written into the result's text unless its call shows that name.
pub(super) fn in_order_of_calls(messages: Vec<Message>) -> Vec<Message> {
    let mut ordered = Vec::with_capacity(messages.len());
    let mut earlier_names: HashMap<String, String> = HashMap::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message.role == Role::Tool {
            ordered.push(stray(message, &earlier_names));
            continue;
        }
        let results = std::iter::from_fn(|| messages.next_if(|next| next.role == Role::Tool)).collect();
        let (answers, strays) = pair(&message.calls, results, &earlier_names);
        let strays: Vec<Message> = strays.into_iter().map(|result| stray(result, &earlier_names)).collect();
        let identified = message.calls.iter().filter(|call| !call.id.is_empty());
        earlier_names.extend(identified.map(|call| (call.id.clone(), call.name.clone())));

        tell_apart(&mut message.calls);
        let answers: Vec<Message> = message.calls.iter().zip(answers).map(|(call, to)| answer(call, to)).collect();
        ordered.push(message);
        ordered.extend(answers.into_iter().chain(strays));
    }
    ordered
}

/// The result of each call up to the last that has one, and the results that are left over.
fn pair(
    calls: &[Call],
    mut results: Vec<Message>,
    earlier_names: &HashMap<String, String>,
) -> (Vec<Option<Message>>, Vec<Message>) {
    let mut answers: Vec<Option<Message>> = vec![None; calls.len()];
    for tie in [Tie::Id, Tie::Name, Tie::Place] {
        let mut waiting: HashMap<&str, VecDeque<usize>> = HashMap::new();
        for (place, call) in calls.iter().enumerate().filter(|&(place, _)| answers[place].is_none()) {
            let key = match tie {
                Tie::Id => &call.id,
                Tie::Name => &call.name,
                Tie::Place => "",
            };
            waiting.entry(key).or_default().push_back(place);
        }
        for result in std::mem::take(&mut results) {
            let key = match tie {
                Tie::Id => Some(result.call_id.as_str()).filter(|id| !id.is_empty()),
                // Only a result with no name finds the empty key of `Place`.
                Tie::Name | Tie::Place => {
                    (!earlier_names.contains_key(&result.call_id)).then_some(result.name.as_str())
                }
            };
            match key.and_then(|key| waiting.get_mut(key)?.pop_front()) {
                Some(place) => answers[place] = Some(result),
                None => results.push(result),
            }
        }
    }
    answers.truncate(answers.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
    (answers, results)
}

/// Gives the calls of a turn ids of their own if they share one, since some templates look a result's name up by id.
fn tell_apart(calls: &mut [Call]) {
    if calls.iter().map(|call| &call.id).collect::<HashSet<_>>().len() < calls.len() {
        for (place, call) in calls.iter_mut().enumerate() {
            call.id = format!("call_{place}");
        }
    }
}

fn answer(call: &Call, result: Option<Message>) -> Message {
    let mut result = result.unwrap_or_else(|| Message::tool("", NO_RESULT));
    if result.name != call.name {
        let name = std::mem::take(&mut result.name);
        label(&mut result, &name);
    }
    Message { call_id: call.id.clone(), name: call.name.clone(), ..result }
}

fn stray(mut result: Message, earlier_names: &HashMap<String, String>) -> Message {
    if result.name.is_empty() {
        let name = earlier_names.get(&result.call_id).map_or("", String::as_str);
        result.name = name[..name.floor_char_boundary(MAX_NAME_BYTES)].to_owned();
    }
    let name = result.name.clone();
    label(&mut result, &name);
    result
}
