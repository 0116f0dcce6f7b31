//! What a prompt means for its reply. Receipts store it, so each value keeps its meaning for good.

use serde::{Deserialize, Serialize};

use crate::{Format, Tool, ToolChoice};

/// All that decides how a reply is constrained and read. The default is free text that continues its prompt.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    #[serde(default = "Edition::first")]
    pub edition: Edition,
    pub opening: Opening,
    /// Whether the reply is a text of its own, from whose start the tokenizer's decoder may drop a space.
    #[serde(default)]
    pub new_turn: bool,
    pub thinking_budget: Option<usize>,
    pub format: Option<Format>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    pub single_call: bool,
    /// Whether a call must name one of `tools` even when the model chooses freely.
    #[serde(default)]
    pub only_listed_tools: bool,
}

impl Rules {
    /// Whether they constrain the reply, so that [`Chat::guide`](crate::Chat::guide) has something to compile.
    pub fn is_binding(&self) -> bool {
        self.budget().is_some() || self.binds_answer()
    }

    /// The thinking budget, if the reply can reason.
    pub(crate) fn budget(&self) -> Option<usize> {
        self.thinking_budget.filter(|_| matches!(self.opening, Opening::MayThink | Opening::Thinking))
    }

    pub(crate) fn must_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_)) && !self.tools.is_empty()
    }

    pub(crate) fn binds_answer(&self) -> bool {
        let tools_bind = self.tool_choice != ToolChoice::Auto
            || self.single_call
            || self.only_listed_tools
            || self.tools.iter().any(|tool| tool.strict);
        self.format.is_some() || (tools_bind && !self.tools.is_empty())
    }
}

/// How rules become a grammar. A change that would allow other tokens for rules that are stored takes a new edition.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edition {
    /// A schema is enforced as it is or not at all, the call syntaxes that are not JSON know fewer keywords, GLM's,
    /// Mistral's and Harmony's calls are tagged JSON, and only a call's opening marker starts its grammar.
    First,
    /// Schemas are rewritten to what can be enforced, and grammars are checked against the limits beforehand.
    #[default]
    Second,
}

impl Edition {
    fn first() -> Self {
        Self::First
    }
}

/// Where the prompt leaves the model.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Opening {
    #[default]
    Answer,
    /// Thinking is off, but the prompt has not closed the block, so some models write an empty one. It is read as
    /// reasoning, and a grammar makes no room for it.
    ThinkingOff,
    /// It reasons if its reply begins with the marker.
    MayThink,
    Thinking,
}
