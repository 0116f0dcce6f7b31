//! The tools of a Responses request, and the changes that its items make to them.

use verbatim_chat::Tool;

use crate::Result;
use crate::api::read::tools::{self, ClientTool, Kind, Toolbox};
use crate::api::read::{Builtin, Fields, Node};
use crate::table::Verdict;

/// Declares the `tools` of `holder`.
pub(super) fn declare_all(holder: &mut Fields, namespace: Option<&str>, toolbox: &mut Toolbox) -> Result<()> {
    holder.list("tools")?.into_iter().try_for_each(|tool| declare(tool, namespace, toolbox))
}

fn declare(tool: Node, namespace: Option<&str>, toolbox: &mut Toolbox) -> Result<()> {
    let mut fields = tool.open()?;
    let builtin =
        |builtin, fields: &mut Fields| tools::builtin(builtin, fields).map(|tool| (tool, Kind::Builtin(builtin)));
    let (tool, kind) = match fields.type_name() {
        "function" => (tools::function(&mut fields)?, Kind::Function),
        "custom" => (tools::custom(&mut fields)?, Kind::Custom),
        "namespace" => return declare_namespace(&mut fields, namespace, toolbox),
        "apply_patch" => builtin(Builtin::ApplyPatch, &mut fields)?,
        "local_shell" => builtin(Builtin::LocalShell, &mut fields)?,
        "shell" => {
            let (mut tool, kind) = builtin(Builtin::Shell, &mut fields)?;
            if let Some(mut environment) = fields.object("environment")? {
                tools::describe(&mut tool, &mut environment, "skills", "Skills to read before use")?;
            }
            (tool, kind)
        }
        _ => match client_search(&mut fields)? {
            Some(tool) => (tool, Kind::Search),
            None => {
                fields.leave_out();
                return Ok(());
            }
        },
    };
    toolbox.declare(&fields, tool, namespace, kind)
}

/// The function for a `tool_search` that the client runs. `None` for any hosted tool.
fn client_search(fields: &mut Fields) -> Result<Option<Tool>> {
    if fields.take::<String>("execution")?.as_deref() != Some("client") {
        fields.whole();
        return Ok(None);
    }
    Ok(Some(Tool {
        name: fields.type_name().to_owned(),
        description: fields.take("description")?,
        parameters: fields.node("parameters").map(|schema| schema.map()).transpose()?.map(Into::into),
        strict: false,
    }))
}

/// Its description is given once, with its first tool.
fn declare_namespace(fields: &mut Fields, outer: Option<&str>, toolbox: &mut Toolbox) -> Result<()> {
    let own_name: String = fields.require("name")?;
    let name = tools::declared_name(fields, outer, &own_name)?;
    let (description, first) = (fields.or_default::<String>("description")?, toolbox.len());
    declare_all(fields, Some(&name), toolbox)?;
    if !description.is_empty() {
        toolbox.introduce(first, &format!("About the tools of {name}: {description}"));
    }
    Ok(())
}

/// The `tools` of a `configuration_update`.
pub(super) fn update(update: &mut Fields, toolbox: &mut Toolbox) -> Result<()> {
    let mut entries = Vec::new();
    if let Some(replacements) = update.node("replace") {
        toolbox.set_offered(false, |_| true);
        entries = replacements.items()?;
    }
    entries.append(&mut update.list("add")?);
    for entry in entries {
        let mut entry = entry.open()?;
        match entry.node("reference") {
            Some(reference) => set_offered(reference, true, toolbox)?,
            None => declare(entry.required_node("definition")?, None, toolbox)?,
        }
    }
    update.list("remove")?.into_iter().try_for_each(|reference| set_offered(reference, false, toolbox))
}

fn set_offered(reference: Node, is_offered: bool, toolbox: &mut Toolbox) -> Result<()> {
    let mut fields = reference.clone().open()?;
    if fields.verdict() == Some(Verdict::Ignore) {
        return Ok(());
    }
    let name = fields.take::<String>("name")?.unwrap_or_else(|| fields.type_name().to_owned());
    let (namespace, is_namespace) = (fields.take::<String>("namespace")?, fields.type_name() == "namespace");
    let is_meant = |tool: &ClientTool| match is_namespace {
        true => tool.namespace.as_ref() == Some(&name),
        false => tool.name == name && tool.namespace == namespace,
    };
    if toolbox.set_offered(is_offered, is_meant) || !is_offered {
        return Ok(());
    }
    Err(reference.invalid("names no tool that has been declared"))
}
