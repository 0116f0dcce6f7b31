//! Progress bars. They go to standard error, and only if it is a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use verbatim_checkpoint::Download;
use verbatim_program::{Matrix, Program};

fn bar(message: String, total: u64, counts: &str) -> ProgressBar {
    let template = format!("{{msg}} [{{bar:30}}] {counts} {{eta}}");
    let style = ProgressStyle::with_template(&template).expect("the template is valid").progress_chars("=> ");
    ProgressBar::new(total).with_style(style).with_message(message).with_finish(ProgressFinish::AndClear)
}

fn bytes(message: String, total: u64) -> ProgressBar {
    bar(message, total, "{bytes}/{total_bytes} {bytes_per_sec}")
}

pub fn items(message: &str, total: usize) -> ProgressBar {
    bar(message.to_owned(), total as u64, "{pos}/{len}")
}

pub fn stored_bytes(program: &Program) -> usize {
    program.matrices().into_iter().map(Matrix::stored_bytes).sum()
}

/// Runs `work` under a bar that counts the matrices of `programs`.
pub fn over_matrices<T>(message: &str, programs: &[&Program], work: impl FnOnce(verbatim_program::Progress) -> T) -> T {
    over_bytes(message, programs.iter().map(|program| stored_bytes(program)).sum(), work)
}

pub fn over_bytes<T>(message: &str, total: usize, work: impl FnOnce(verbatim_program::Progress) -> T) -> T {
    let bar = bytes(message.to_owned(), total as u64);
    work(&|done| {
        bar.inc(done as u64);
        // Log lines may follow before `work` returns.
        if Some(bar.position()) >= bar.length() {
            bar.finish_and_clear();
        }
    })
}

/// One bar, and one log line, for each file.
pub fn downloads() -> impl FnMut(Download) {
    let mut current: Option<(String, ProgressBar)> = None;
    move |Download { file, done, total }| {
        current.take_if(|(name, _)| name != file);
        let (_, bar) = current.get_or_insert_with(|| {
            let shown = file.escape_debug().to_string();
            tracing::info!("fetching {shown} ({})", indicatif::HumanBytes(total));
            (file.to_owned(), bytes(shown, total).with_position(done))
        });
        bar.set_position(done);
    }
}
