_target_: tests.samples.plain.PlainRuntime
framework: plain
