# Only metrics.jsonl and the console.
{}
