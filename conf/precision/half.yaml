# model.half(), to show why not.
name: half
