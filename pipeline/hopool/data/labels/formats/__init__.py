"""One reader for each format of label file. A reader returns a `LabelTable`, or None if the file has another format."""
