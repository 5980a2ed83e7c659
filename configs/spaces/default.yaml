# Every dimension is `auto`: all that the framework accepts.
{}
